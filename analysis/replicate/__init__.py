"""`replicate`: run the theories' experiments, and report which of their claims hold."""
