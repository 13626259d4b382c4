import math
import threading
import warnings
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

from quiet_attention import apply_sink, convert, quiet_attention, softmax1, verify
from quiet_attention._trace.softmaxes import ROUTER
from quiet_attention.diagnostics import measure
from tests.support import oracle, torchscript
from tests.support.modules import encoder, sample
from tests.support.oracle import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|flex_attention called)")


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.project = function, nn.Linear(8, 8).double()

    def forward(self, x):
        return self.function(self.project(x))


def then(module):
    return nn.ModuleDict({"quiet": convert(encoder()), "extra": module})


def run_both(model, x):
    model.forward = lambda x: model["extra"](model["quiet"](x))
    return verify(model, x)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_lists_what_ran_and_names_what_is_ordinary(training, padded):
    model = encoder().train(training)
    options = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])} if padded else {}
    route = "SDPA" if training else "native fast path"
    with pytest.raises(RuntimeError, match=rf"layers.0.self_attn \({route}\), layers.1.self_attn"):
        verify(model, sample(), **options)
    convert(model, sink=1.5, where=lambda name, module: "1" in name)
    table = verify(model, sample(), **options)
    assert list(table) == [
        ("layers.0.self_attn", route, "none: left out by where"),
        ("layers.1.self_attn", "fused", "1.5"),
    ]
    assert str(table).splitlines()[2].split() == ["layers.1.self_attn", "fused", "1.5"]


def math_sdpa(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x)


def by_hand(x):
    terms = (x @ x.mT).exp()
    return (terms / terms.sum(-1, keepdim=True)) @ x


def flex_attention(x, finish):
    x = x[None].float()
    output, aux = flex.flex_attention(x, x, x, return_aux=flex.AuxRequest(lse=True))
    return apply_sink(output, aux.lse, 2.0) if finish else output


LATENTS = nn.Parameter(torch.ones(3, 8).double())
ORDINARY = {
    "SDPA": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
    "math SDPA": math_sdpa,
    "matmul": lambda x: F.dropout((x @ x.mT / 3 + 1).float().softmax(-1), 0.5).double() @ x,
    "2-D": lambda x: (x[0] @ x[0].T).softmax(-1) @ x[0],
    "einsum": lambda x: torch.einsum("bsd,bls->bld", x, torch.einsum("bld,bsd->bls", x, x).softmax(-1)),
    "by hand": by_hand,
    "with an epsilon": lambda x: (e := (x @ x.mT).exp()) / (1e-6 + e.sum(-1, True)) @ x,
    "learned query": lambda x: (LATENTS @ x.mT).softmax(-1) @ x,
    "learned query in SDPA": lambda x: F.scaled_dot_product_attention(LATENTS[None], x[:1], x[:1]),
    "pooling": lambda x: (x[0] @ LATENTS[0]).softmax(-1) @ x[0],
    "heads averaged": lambda x: (x @ x.mT).softmax(-1).mean(0) @ x[0],
    "distances": lambda x: (-torch.cdist(x, x)).softmax(-1) @ x,
    "flex": lambda x: flex_attention(x, False),
    "no sink": lambda x: quiet_attention(x, x, x, sink=-math.inf),
}


DOUBTFUL = {"learned query", "pooling", "heads averaged", "distances"}


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_finds_ordinary_attention(kind, mode):
    model, x = then(Lambda(ORDINARY[kind])), sample()
    message = r"extra \(Lambda\) mixes" if kind in DOUBTFUL else r"ordinary softmax attention ran in extra \("
    with mode(), pytest.raises(RuntimeError, match=message):
        run_both(model, x)


@pytest.mark.parametrize(
    ("function", "row"),
    [
        (lambda x: softmax1(x @ x.mT) @ x, ("softmax1", "0")),
        (lambda x: (e := (x @ x.mT).exp()) / (1 + e.sum(-1, True)) @ x, ("softmax1", "written by hand")),
        (lambda x: quiet_attention(x, x, x, backend="zero_key"), ("zero_key", "0")),
        (
            lambda x: quiet_attention(x, x, x, sink=torch.tensor([1.0, 2]), softcap=9),
            ("reference", "1 to 2 (2 values)"),
        ),
        (lambda x: flex_attention(x, True), ("flex_attention + apply_sink", "2")),
    ],
)
def test_hand_written_quiet_attention(function, row):
    assert run_both(then(Lambda(function)), sample())[-1] == ("extra", *row)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Parameter(torch.randn(8, 8).double()), nn.Linear(8, 64).double()

    def forward(self, x):
        shares = torch.einsum("bld,ed->ble", x, self.router).softmax(-1) + (x @ self.router).softmax(-1)
        mixed = (shares.unsqueeze(-2) @ self.experts(x).unflatten(-1, (8, 8))).squeeze(-2)
        return (mixed @ mixed.mT).softmax(-1)  # a contrastive classifier


def test_routers_and_classifiers_are_not_attention():
    assert run_both(then(Experts()), sample())[2:] == (("extra", "softmax", f"none: {ROUTER}"),)
    with pytest.raises(RuntimeError, match="no attention ran"):
        verify(Experts(), sample())


class Latents(nn.Module):
    """Learned queries over the tokens, or a router with as many experts: only the softmax's axis differs."""

    def __init__(self, count, attends, as_linear):
        super().__init__()
        self.latents, self.attends, self.as_linear = nn.Parameter(torch.randn(count, 8)), attends, as_linear

    def forward(self, x):
        scores = F.linear(x, self.latents).mT if self.as_linear else self.latents @ x.mT
        scores = (scores * 0.5).contiguous().masked_fill(x[..., :1].mT > 9, -math.inf)
        attended = scores.softmax(-1 if self.attends else -2) @ x
        return quiet_attention(x, x, x), attended


@pytest.mark.parametrize("as_linear", [False, True])
@pytest.mark.parametrize("batch", [(), (1,), (8,)])
@pytest.mark.parametrize(("count", "tokens"), [(64, 16), (64, 32), (8, 8), (1, 8), (4, 64), (7, 5)])
def test_no_coincidence_of_sizes_hides_attention_or_accuses_a_router(count, tokens, batch, as_linear):
    x = torch.randn(*batch, tokens, 8)
    if count > 1:  # A softmax over one feature shows nothing.
        assert [row.sink for row in verify(Latents(count, False, as_linear), x)] == ["0", f"none: {ROUTER}"]
    with pytest.raises(RuntimeError, match="cannot tell"):
        verify(Latents(count, True, as_linear), x)


@pytest.mark.parametrize("mixed", [2, 3])
def test_finds_attention_whose_heads_talk(mixed):
    before, after = nn.Linear(2, mixed).double(), nn.Linear(mixed, 2).double()

    def attend(x):
        x = x.unflatten(-1, (2, 4)).transpose(1, 2)
        weights = before((x @ x.mT).movedim(1, -1)).movedim(-1, 1).softmax(-1)
        return after(weights.movedim(1, -1)).movedim(-1, 1) @ x

    with pytest.raises(RuntimeError, match=r"extra \(Lambda\) mixes"):
        run_both(then(Lambda(attend)), sample())


def test_a_square_router_after_a_product_of_activations_is_not_attention():
    router = nn.Linear(8, 8).double()
    model = then(Lambda(lambda x: router(x @ (x.mT @ x)).softmax(-1).mT @ x))
    assert run_both(model, sample())[2].sink == f"none: {ROUTER}"


def test_a_model_in_its_own_inference_mode_is_read():
    """The tracer is then handed `linear` and `matmul` whole, as it is handed `linear` on MPS."""

    @torch.inference_mode()
    def attend(x):
        x = F.linear(x, LATENTS)
        return torch.einsum("bls,bsd->bld", (x @ x.mT).softmax(-1), x), F.linear(x, LATENTS.T).softmax(
            -1
        ) @ x.new_ones(2, 8, 2)

    model, x = Lambda(attend), sample()
    assert [row.sink for row in verify(convert(model, example=x), x)] == ["0", f"none: {ROUTER}"]
    assert_near(model(x)[0], oracle.attention(*[model.project(x) @ LATENTS.T] * 3, scale=1))


def test_a_sink_that_a_division_cancels_is_ordinary():
    model = then(Lambda(lambda x: F.normalize(softmax1(x @ x.mT), p=1, dim=-1) @ x))
    with pytest.raises(RuntimeError, match=r"ran in extra \(softmax1, and then divided"):
        run_both(model, sample())


def test_sees_through_torch_compile():
    assert len(verify(torch.compile(convert(encoder()), backend="eager"), sample())) == 2


@pytest.mark.parametrize("fails", [False, True])
def test_leaves_the_state_as_it_was(fails):
    last = Lambda(lambda x: x[99] if fails else x)
    model, x = nn.Sequential(convert(encoder()), nn.BatchNorm1d(5).double(), nn.Dropout(), last), sample()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    buffer, state = model[1].running_mean, torch.get_rng_state()
    if fails:
        with pytest.raises(IndexError):
            verify(model, x)
    else:
        verify(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and model[1].running_mean is buffer and torch.equal(state, torch.get_rng_state())
    assert not nn.modules.module._global_forward_pre_hooks


def test_restores_a_cache_together_with_the_length_that_describes_it():
    def grow(x):
        last.length, last.table = 5, torch.ones(5)
        last.seen.append(5)
        return x

    last = Lambda(grow)
    last.length, last.seen = 0, []
    last.register_buffer("table", None)
    verify(nn.Sequential(convert(encoder()), last), sample())
    assert (last.length, last.table, last.seen) == (0, None, [])


def test_bad_input():
    with pytest.raises(TypeError, match=r"model.*function"):
        verify(softmax1, sample())
    with pytest.raises(ValueError, match="lazy"):
        verify(nn.LazyLinear(2), sample())


def test_takes_a_batch_in_each_form():
    model, x = convert(encoder(), sink=2.0), sample()
    expected = [(f"layers.{index}.self_attn", "fused", "2") for index in range(2)]
    for batch in (x, (x,), [x, None], {"src": x, "mask": None}, UserDict(src=x)):
        assert list(verify(model, batch)) == expected
    with pytest.raises(TypeError, match="source"):
        verify(model, {"source": x})


@pytest.mark.parametrize("batch", [lambda x: {"x": x}, lambda x: [x, x]], ids=["dict", "list"])
def test_a_model_that_takes_a_dict_or_a_list_gets_it_whole(batch):
    class Detector(nn.Module):
        def forward(self, x, targets=None):
            assert x is given
            x = x["x"] if isinstance(x, dict) else x[0]
            return quiet_attention(x, x, x)

    given = batch(sample())
    assert len(verify(Detector(), given)) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("look", [verify, lambda model, x: measure(model, [x])], ids=["verify", "measure"])
def test_a_recorded_graph_is_refused(look):
    layer, x = convert(encoder().layers[0]), sample()
    exported = torch.export.export(layer, (x,))
    for graph in (exported.module(), nn.Sequential(exported.module()), torchscript.trace(layer, x)):
        with pytest.raises(TypeError, match=r"exported|TorchScript"):
            look(graph, x)


def test_a_graph_of_python_calls_is_read():
    assert len(verify(torch.fx.symbolic_trace(nn.Sequential(convert(encoder()))), sample())) == 2


def test_overlapping_calls_restore_the_process_and_the_model():
    arrived, may_leave = ([threading.Event() for _ in range(2)] for _ in range(2))

    def wait(x):
        turn = int(arrived[0].is_set())
        arrived[turn].set()
        assert may_leave[turn].wait(20)
        return x

    model = nn.Sequential(convert(encoder()), nn.BatchNorm1d(5).double(), nn.Dropout(), Lambda(wait))
    x, buffer = sample(), model[1].running_mean
    state, filters = torch.get_rng_state(), list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        calls = []
        for event in arrived:
            calls.append(pool.submit(verify, model, x))
            assert event.wait(20)
        for event, call in zip(may_leave, calls, strict=True):  # the first to arrive leaves first
            event.set()
            assert len(call.result()) == 2
    assert model[1].running_mean is buffer and not buffer.any()
    assert torch.equal(state, torch.get_rng_state()) and warnings.filters == filters
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)(x)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (lambda x: torch.randn_like(x, dtype=torch.float16), 0.0, 1.0),
        (lambda x: torch.randint_like(x, 2), 0.5, 0.5),
        (lambda x: torch.randint_like(x, 3, 5, dtype=torch.long), 3.5, 0.5),
    ],
)
def test_noise_shaped_like_a_tensor_leaves_the_random_state_alone(draw, mean, deviation):
    like, drawn = torch.empty(100, 200, dtype=torch.float64).T, []
    model, x = nn.Sequential(convert(encoder()), Lambda(lambda x: drawn.append(draw(like)) or x)), sample()
    state = torch.get_rng_state()
    verify(model, x)
    assert torch.equal(state, torch.get_rng_state())
    noise, ordinary = drawn[0], draw(like)
    assert (noise.dtype, noise.shape, noise.stride()) == (ordinary.dtype, ordinary.shape, ordinary.stride())
    assert [noise.double().mean(), noise.double().std()] == pytest.approx([mean, deviation], abs=0.03)


def test_another_threads_random_numbers_are_not_rewound():
    drawn = []

    def draw_elsewhere(x):
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(torch.rand, 4).result())
        return x + torch.randn_like(x) + torch.rand(8) + torch.randint(2, (8,)) + torch.randperm(8)

    verify(nn.Sequential(convert(encoder()), nn.Dropout(), Lambda(draw_elsewhere)), sample())
    drawn.append(torch.rand(4))
    torch.manual_seed(0)
    nn.Sequential(encoder(), Lambda(None)), sample()
    assert torch.equal(torch.cat(drawn), torch.cat([torch.rand(4), torch.rand(4)]))
