"""Which algorithm a model runs. Every fit is in closed form, so each probe makes them."""
