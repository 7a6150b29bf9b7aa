"""What counts as a layer, what it is called, and what its neurons are."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nncov
from tests.support.awkward import Experts, Wired, branching, mlp, small_cnn, weight
from tests.support.spy import assert_same, trace_of, values_of


def test_layers_are_taken_before_normalisation_and_averaged():
    model, x = small_cnn().eval(), torch.randn(5, 3, 6, 7)
    assert_same(values_of(model, x), {"0": model[0](x).mean((2, 3)), "5": model(x)})
    torch.testing.assert_close(trace_of(model, x), model[:5](x).detach())


@pytest.mark.parametrize(
    ("how", "reduce"),
    [("max", lambda v: v.amax((2, 3))), ("last", lambda v: v[:, :, -1, -1]), ("none", lambda v: v.flatten(1))],
)
def test_reductions(how, reduce):
    model, x = small_cnn().eval(), torch.randn(5, 3, 6, 7)
    assert_same(values_of(model, x, reduce=how), {"0": reduce(model[0](x)), "5": model(x)})


@pytest.mark.parametrize("how", ["mean", "none", "last"])
def test_in_place_steps_change_nothing(how):
    def in_place(m, x):
        x -= 1
        h = m.a(x)
        h += 1
        g = F.relu(h, inplace=True).flatten(1)
        out = m.b(g)
        g *= 0
        return out.relu_()

    model, x = Wired(in_place, a=nn.Conv2d(3, 2, 1), b=nn.Linear(2, 3)), torch.randn(6, 3, 1, 1)
    kept, first = x.clone(), model.a(x - 1).flatten(1)
    assert_same(values_of(model, x, reduce=how), {"a": first, "b": model.b((first + 1).relu())})
    torch.testing.assert_close(trace_of(model, x, reduce=how), (first + 1).relu().detach())
    assert torch.equal(x, kept)


def test_one_module_called_three_times_at_different_widths():
    parts = {"a": nn.Linear(4, 5), "b": nn.Linear(5, 6), "c": nn.Linear(6, 7), "act": nn.ReLU(inplace=True)}
    model, x = Wired(lambda m, x: m.act(m.c(m.act(m.b(m.act(m.a(x)))))), **parts), torch.randn(9, 4)
    first = model.a(x).relu()
    expected = {"act": first, "act#2": model.b(first).relu(), "act#3": model(x)}
    assert_same(values_of(model, x, activations=True, batch_size=4), expected)
    assert_same(values_of(model, x, layers="act"), expected)
    assert list(values_of(model, x, layers="act#2")) == ["act#2"]


def test_a_shared_convolution_is_a_layer_per_call():
    model = Wired(lambda m, x: m.conv(m.conv(m.conv(x))), conv=nn.Conv1d(2, 2, 3))
    x = torch.randn(3, 2, 9)
    assert {name: v.shape[1] for name, v in values_of(model, x, reduce="none").items()} == {
        "conv": 14,
        "conv#2": 10,
        "conv#3": 6,
    }


def test_function_calls_are_found():
    def calls(m, x):
        h = torch.tanh(F.conv2d(x, m.kernel, padding="same"))
        h = F.conv_transpose2d(input=h, weight=2 * m.kernel).relu().mean((2, 3))
        return F.gelu(h) @ m.matrix.T + m.bias

    block = Wired(calls, kernel=weight(4, 3, 3, 3), matrix=weight(2, 3), bias=weight(2))
    model, x = nn.Sequential(block), torch.randn(5, 3, 6, 6)
    first = F.conv2d(x, block.kernel, padding=1)
    second = F.conv_transpose2d(first.tanh(), 2 * block.kernel)
    expected = {
        "0.conv2d(kernel)#1": first.mean((2, 3)),
        "0.conv_transpose2d#1": second.mean((2, 3)),
        "0.matmul(matrix)#1": model(x),
    }
    assert_same(values_of(model, x), expected, 1e-4)
    expected = {
        "0.tanh#1": first.tanh().mean((2, 3)),
        "0.relu#1": second.relu().mean((2, 3)),
        "0.gelu#1": F.gelu(second.relu().mean((2, 3))),
    }
    assert_same(values_of(model, x, activations=True), expected, 1e-4)


def test_calls_in_two_arms_of_an_if_are_two_layers():
    model = Wired(lambda m, x: F.linear(x, m.a if x.mean() > 0 else m.b), a=weight(2, 4), b=weight(2, 4))
    x = torch.rand(5, 4)
    assert_same(values_of(model, [x, -x]), {"linear(a)#1": x @ model.a.T, "linear(b)#1": -x @ model.b.T})


def test_a_subclass_is_measured_before_its_own_activation():
    class Fused(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    model, x = nn.Sequential(Fused(4, 3)), torch.randn(5, 4)
    assert_same(values_of(model, x), {"0": F.linear(x, model[0].weight, model[0].bias)})


def test_a_projection_written_with_addmm_takes_its_modules_name():
    def project(m, x):
        return torch.addmm(m.bias, x.view(-1, 4), m.weight).view(*x.shape[:-1], 6)

    model, x = nn.Sequential(Wired(project, weight=weight(4, 6), bias=weight(6))), torch.randn(5, 7, 4)
    assert_same(values_of(model, x), {"0": model(x).mean(1)})


def test_parametrised_weights():
    model, x = nn.Sequential(nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))), torch.randn(5, 4)
    assert_same(values_of(model, x), {"0": model(x)})


def test_dropout_flatten_and_identity_change_nothing():
    a, b, x = nn.Linear(4, 6), nn.Linear(6, 3), torch.randn(40, 4)
    bare = Wired(lambda m, x: m.b(m.a(x).relu()), a=a, b=b)
    extras = nn.Sequential(nn.Dropout(0.9), nn.Flatten(), nn.Identity())
    busy = Wired(lambda m, x: m.b(m.extras(m.a(x).relu())), a=a, extras=extras, b=b)
    first, second = (nncov.measure(model, x, train=2 * x).to_dict() for model in (bare, busy))
    assert (first["criteria"], first["fingerprints"]) == (second["criteria"], second["fingerprints"])


def test_channels_last_linear_layers_and_their_activations():
    parts = {"conv": nn.Conv2d(3, 5, 1), "wide": nn.Linear(5, 5), "act": nn.GELU()}
    model, x = Wired(lambda m, x: m.act(m.wide(m.conv(x).movedim(1, -1))), **parts), torch.randn(5, 3, 5, 5)
    assert_same(values_of(model, x, activations=True), {"act": model(x).mean((1, 2))})


@pytest.mark.parametrize("batch_inner", [False, True])
def test_frames_folded_into_the_batch(batch_inner):
    conv = nn.Conv2d(2, 3, 1)
    model = Wired(lambda m, x: m.conv((x.transpose(0, 1) if batch_inner else x).flatten(0, 1)).sum(), conv=conv)
    x = torch.randn(6, 6, 2, 5, 5)
    assert_same(values_of(model, x), {"conv": torch.stack([conv(clip).mean((0, 2, 3)) for clip in x])})


def test_a_layer_that_ignores_the_input_is_skipped_even_at_its_own_batch_size():
    parts = {"prototypes": weight(6, 4), "project": nn.Linear(4, 4), "embed": nn.Linear(4, 4)}
    model, x = Wired(lambda m, x: m.embed(x) @ m.project(m.prototypes).T, **parts), torch.randn(6, 4)
    found = nncov.layers(model, x)
    assert [layer.name for layer in found.measured] == ["embed"]
    assert [(layer.name, layer.reason) for layer in found.skipped] == [("project", "does not depend on the input")]


@pytest.mark.parametrize(
    "signs", [[1, -1, 1, 1, -1, -1, 1], [1] * 6 + [-1], [-1, -1, -1, 1, -1, -1, -1], [1, -1] + [1] * 5]
)
def test_inputs_routed_to_different_layers(signs):
    model, x = Experts(), torch.rand(7, 4) * torch.tensor(signs)[:, None]
    found, chosen = values_of(model, x), x[:, 0] > 0
    assert_same(dict(sorted(found.items())), {"left": model.left(x[~chosen]), "right": model.right(x[chosen])})
    assert "one at a time" in nncov.measure(model, x).notes[0]


def test_branches_are_merged_and_a_layer_that_never_runs_is_named():
    model, x = branching(), torch.rand(6, 4)
    run = nncov.measure(model, [x, -x, x[:2]])
    assert {layer.name: layer.inputs for layer in run.layers} == {"high": 8, "out": 14, "low": 6}
    assert run["nc"].total == 13
    assert "Not measured: unused (never ran)." in run.warnings
    parts = [nncov.measure(model, part) for part in ([x, x[:2]], [-x])]
    assert "low" in parts[0].warnings[0]
    both = nncov.combine(*parts)
    assert [r.value for r in both.criteria] == pytest.approx([r.value for r in run.criteria])
    assert both.warnings == run.warnings


def test_a_branch_that_only_one_of_reference_and_suite_takes():
    run = nncov.measure(branching(), torch.rand(30, 4), train=-torch.rand(30, 4), criteria=["nc", "kmnc"])
    assert (run["nc"].total, run["nc"].layers["low"].covered) == (13, 0)
    assert set(run["kmnc"].layers) == {"low", "out"}
    assert any("No input of the suite reached low" in warning for warning in run.warnings)
    assert "kmnc: Left out, because no reference input reached them: high." in run.warnings


def test_globs_select_layers_or_else_modules():
    model, x = nn.Sequential(small_cnn(), mlp(3)).eval(), torch.randn(5, 3, 6, 6)
    assert list(values_of(model, x, layers="1.*")) == ["1.0", "1.2"]
    expected = {"0.1": model[0][:2](x).mean((2, 3)), "0": model[0](x), "1.2": model(x)}
    assert_same(values_of(model, x, layers=["0", "0.1", "*.2"]), expected)


def test_a_selection_that_matches_nothing_lists_candidates():
    with pytest.raises(nncov.NncovError, match=r"'fc\*' matches nothing. Layers: 0, 5. Other modules: 1, 2"):
        nncov.measure(small_cnn(), torch.randn(2, 3, 6, 6), layers=["0", "fc*"])
    with pytest.raises(nncov.NncovError, match="No selected layer ran"):
        nncov.measure(branching(), torch.rand(2, 4), layers="unused")
    with pytest.raises(nncov.NncovError, match="ran no convolution"):
        nncov.measure(nn.ReLU(), torch.rand(2, 4))


def test_the_trace_can_be_named():
    model, x = small_cnn().eval(), torch.randn(5, 3, 6, 6)
    torch.testing.assert_close(trace_of(model, x, trace="1"), model[:2](x).mean((2, 3)).detach())
    torch.testing.assert_close(trace_of(model, x, trace="5", layers="0"), model(x).detach())
    with pytest.raises(nncov.NncovError, match="not a layer or module"):
        nncov.measure(model, x, trace="9")


def test_the_listing_gives_a_reason_for_each_module():
    odd = Wired(lambda m, x: torch.einsum("bi,ij->bj", x, m.mixing), mixing=weight(3, 3))
    found = nncov.layers(nn.Sequential(*small_cnn(), odd), torch.randn(2, 3, 6, 6))
    assert [(layer.name, layer.type, layer.neurons) for layer in found.measured] == [
        ("0", "Conv2d", 4),
        ("5", "Linear", 3),
    ]
    reasons = [layer.reason.split()[0].rstrip(";") for layer in found.skipped]
    assert reasons == ["normalisation", "activation", "pooling", "reshape", "its"]
    assert found.trace == "5 (input)"


def test_dead_neurons_are_told_from_missed_ones():
    model = nn.Linear(1, 3)
    model.weight.data, model.bias.data = torch.tensor([[0.0], [1], [-1]]), torch.tensor([-1.0, 0, 0])
    (layer,) = nncov.measure(model, torch.tensor([[-1.0]]), train=torch.tensor([[1.0], [-1]]), criteria="nc").layers
    assert (layer.never_active, layer.missed) == ([0], [1])


def test_a_layer_whose_width_changes_is_refused():
    with pytest.raises(nncov.NncovError, match="had 64 neurons and now has 100"):
        nncov.measure(small_cnn(), [torch.randn(4, 3, 6, 6), torch.randn(4, 3, 7, 7)], reduce="none")


def test_a_container_whose_own_weights_are_multiplied_unseen_is_named():
    class Mixer(nn.Module):
        def __init__(self, multiply):
            super().__init__()
            self.table, self.out, self.multiply = nn.Parameter(torch.randn(4, 4)), nn.Linear(4, 3), multiply

        def forward(self, x):
            return self.out(torch.einsum("bi,ij->bj", x, self.table) if self.multiply else x + self.table[0])

    warnings = [nncov.measure(nn.Sequential(Mixer(m)), torch.randn(5, 4), criteria="nc").warnings for m in (1, 0)]
    assert warnings[0][0].startswith("Not measured: 0 ") and not warnings[1]
