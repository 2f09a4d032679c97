import pytest
import torch

from iclprobe.circuits.directions import mirrored, moves, swap_changes
from iclprobe.circuits.interchange import shares
from iclprobe.circuits.patching import changes
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import read_hooked, run_hooked
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks.regression.families import LinearRegression


def normal(*size):
    return torch.randn(*size, generator=stream(0, size), dtype=torch.float64)


def some_moves(prompts):
    resid = normal(200, 12) @ normal(12, 12)
    return resid, moves(normal(12, 2), resid, resid[:, :1], prompts, stream(0))


def test_a_direction_moves_the_reading_alone_and_its_control_as_far_elsewhere():
    resid, found = some_moves(2000)
    reading = found["direction"].reading
    difference = (resid[0] - resid[1]) @ reading
    along, aside = (difference @ found[name].writing for name in ("direction", "random"))
    torch.testing.assert_close(along[0] @ reading, difference)
    assert along[0, 0].abs() < 1e-9  # The coordinate that holds the data.
    assert (aside @ reading).abs().max() < 1e-6
    torch.testing.assert_close(aside.norm(dim=1), along.norm(dim=1))
    assert aside.mean(dim=0).norm() < 0.1 * along[0].norm()


@pytest.mark.lens
def test_swaps_equal_plain_hooks_in_any_chunks(random_model, monkeypatch):
    model = random_model(task=LinearRegression(d=2, examples=4))
    monkeypatch.setattr(Model, "chunk_size", 2)
    base, donor = (model.task.sample(5, stream(seed)) for seed in (0, 1))
    site, key, (_, found) = Site("resid", 1, None, "context"), (1, "resid"), some_moves(5)
    swaps = [{site: found["whole"]}, {site: found["random"]}, mirrored({site: found["random"]})]
    moved = swap_changes(model, base, donor, swaps)
    torch.testing.assert_close(moved[:, :1], changes(model, base, [[site]], donor))
    own, other = (read_hooked(model, batch, [key])[key] for batch in (base, donor))
    shift = (other - own) @ found["random"].reading @ found["random"].writing
    shift = shift * site.mask(base)[..., None]
    for column, sign in ((1, 1), (2, -1)):
        patched = run_hooked(model, base, {key: lambda x, at, sign=sign: x + sign * shift})
        torch.testing.assert_close(moved[:, column], (patched - model.predict(base))[:, -1])


def test_shares_are_not_fooled_by_a_correlated_nuisance():
    own, rest, noise = normal(3, 1000)
    gap = 0.3 * rest - own
    moved = torch.stack([-0.5 * own, 0.7 * gap], dim=1) + 0.1 * noise[:, None]
    table = shares(moved, {"switch": gap}, [own])
    assert table["switch"].tolist() == pytest.approx([0, 0.7], abs=0.03)
    error = 0.1 / 0.3 / 1000**0.5
    assert (table["switch_high"] - table["switch_low"]).tolist() == pytest.approx(
        [2 * 1.96 * error] * 2, rel=0.2
    )
