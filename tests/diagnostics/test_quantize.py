import inspect
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import quiet_attention as qa
from quiet_attention.diagnostics import fake_quantize
from tests.support import oracle
from tests.support.measured_models import Function, encoder, hugging_face, snapshot


def symmetric(weight, bits, over=(0, 1)):
    step = weight.abs().amax(over, keepdim=True) / (2 ** (bits - 1) - 1)
    return (weight / step).round() * step


def asymmetric(x, seen, bits):
    low, high = min(seen.min().item(), 0), max(seen.max().item(), 0)
    step = (high - low) / (2**bits - 1)
    zero = round(-low / step)
    return (((x / step).round() + zero).clamp(0, 2**bits - 1) - zero) * step


def assert_near(actual, expected):
    oracle.assert_near(actual, expected, torch.float32)  # PyTorch's operator holds its step in float32


@pytest.mark.parametrize(("weight_bits", "activation_bits"), [(8, 8), (4, 3), (2, None), (None, 5)])
def test_linear_with_a_range_fixed_over_all_batches(weight_bits, activation_bits):
    model, (seen, x) = nn.Linear(6, 5).double(), torch.randn(2, 8, 6, dtype=torch.float64)
    x = 3 * x  # some of it is clipped
    weight = symmetric(model.weight, weight_bits) if weight_bits else model.weight
    expected = (asymmetric(x, seen, activation_bits) if activation_bits else x) @ weight.T + model.bias
    with fake_quantize(model, iter(seen.split(3)), weight_bits=weight_bits, activation_bits=activation_bits):
        assert_near(model(x), expected)
        assert_near(model(input=x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_planted_outlier_wipes_out_the_other_values(dtype):
    model = nn.Linear(3, 3, bias=False, dtype=dtype)
    nn.init.eye_(model.weight)
    x = torch.tensor([[1.0, 3.0, 255.0]], dtype=dtype)
    with fake_quantize(model, [x]):
        assert model(x).tolist() == [[1, 3, 255]]
    with fake_quantize(model, [x, 8 * x]):
        assert model(x).tolist() == [[0, 0, 256]]


def encoder_layer(layer, x, sink, weight, visit):
    """A post-norm layer written out, with `weight` on each matrix and `visit` at each activation."""

    def linear(site, x, matrix, bias):
        return visit(site, x) @ weight(matrix).T + bias

    attention = layer.self_attn
    packed = linear("packed", x, attention.in_proj_weight, attention.in_proj_bias)
    q, k, v = packed.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    mixed = oracle.attention(q, k, v, sink=sink).transpose(1, 2).flatten(2)
    x = layer.norm1(x + linear("out", mixed, attention.out_proj.weight, attention.out_proj.bias))
    hidden = linear("up", x, layer.linear1.weight, layer.linear1.bias).relu()
    return visit("block", layer.norm2(x + linear("down", hidden, layer.linear2.weight, layer.linear2.bias)))


@pytest.mark.parametrize("converted", [False, True])
def test_stock_and_converted_blocks_are_rounded_at_the_same_places(converted):
    model, x = encoder(layers=1).eval(), torch.randn(2, 5, 16, dtype=torch.float64)
    layer, sink, seen = model.layers[0], 0.0 if converted else -math.inf, {}
    encoder_layer(layer, x, sink, lambda w: w, seen.setdefault)
    expected = encoder_layer(
        layer, x, sink, lambda w: symmetric(w, 5), lambda s, x: asymmetric(x, seen[s], 4)
    )
    model = qa.convert(model) if converted else model
    with fake_quantize(model, [x], weight_bits=5, activation_bits=4), torch.no_grad():
        assert_near(model(x), expected)


@pytest.mark.parametrize("head", [False, True])
def test_the_production_scheme_rounds_rows_and_inputs_but_no_block_output_and_no_head(head):
    body, x, seen = qa.convert(encoder(layers=1)).eval(), torch.randn(2, 5, 16, dtype=torch.float64), {}
    last = nn.Linear(16, 3, dtype=torch.float64) if head else nn.Identity()

    def rounded(site, x):
        return x if site == "block" else asymmetric(x, seen[site], 4)

    encoder_layer(body.layers[0], x, 0.0, lambda w: w, seen.setdefault)
    expected = last(encoder_layer(body.layers[0], x, 0.0, lambda w: symmetric(w, 5, over=1), rounded))
    model = nn.Sequential(body, last)
    with fake_quantize(model, [x], weight_bits=5, activation_bits=4, scheme="production"):
        assert_near(model(x), expected)


def test_the_production_scheme_rounds_conv1d_by_columns_and_leaves_the_language_head():
    model, ids, x = hugging_face("gpt2"), torch.randint(3, 50, (2, 6)), torch.randn(3, 16).double()
    conv = model.transformer.h[0].attn.c_attn
    conv.weight.data[:, 0] = 0
    weight, logits = symmetric(conv.weight, 4, over=0).nan_to_num(), model.lm_head(x)
    with fake_quantize(model, [ids], weight_bits=4, activation_bits=3, scheme="production"):
        assert_near(conv.weight, weight)
        assert torch.equal(model.lm_head(x), logits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "quantizer", ["torch.ao", "Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_a_model_that_is_really_quantized_is_refused(quantizer):
    model = encoder(layers=1).float().eval()
    if quantizer == "torch.ao":
        model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    else:
        torchao = pytest.importorskip("torchao.quantization")
        torchao.quantize_(model, getattr(torchao, quantizer)())
    with pytest.raises(ValueError, match=r"quantized \w+ in 'layers\.0\.linear[12]'"):
        fake_quantize(model, [torch.randn(2, 5, 16)]).__enter__()


def test_separate_projections_are_rounded():
    module = nn.MultiheadAttention(8, 2, kdim=3, vdim=5, bias=False, batch_first=True, dtype=torch.float64)
    inputs = tuple(torch.randn(2, 4, width, dtype=torch.float64) for width in (8, 3, 5))
    weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)

    def mix(inputs, weights):
        heads = [(x @ w.T).view(2, 4, 2, 4).transpose(1, 2) for x, w in zip(inputs, weights, strict=True)]
        return oracle.attention(*heads, sink=-math.inf).transpose(1, 2).flatten(2)

    mixed = mix([asymmetric(x, x, 4) for x in inputs], [symmetric(w, 4) for w in weights])
    expected = asymmetric(mixed, mix(inputs, weights), 4) @ symmetric(module.out_proj.weight, 4).T
    with fake_quantize(module, [inputs], weight_bits=4, activation_bits=4):
        assert_near(module(inputs[0], key=inputs[1], value=inputs[2])[0], expected)


def test_padding_does_not_stretch_the_ranges():
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True, dtype=torch.float64).eval()
    source, target = torch.randn(2, 1, 5, 16, dtype=torch.float64)
    masks = torch.tensor([[[0, 0, 0, 1, 1]], [[1, 0, 0, 0, 0]]], dtype=torch.bool)
    source[masks[0]] *= 100
    target[masks[1]] *= 100
    alone = (source[:, :3], target[:, 1:])
    with fake_quantize(model, [alone]):
        expected = model(*alone)
    with fake_quantize(model, [(source, target, None, None, None, masks[0], masks[1], masks[0])]):
        assert_near(model(*alone), expected)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padding_that_only_a_4d_mask_marks_does_not_stretch_the_ranges(implementation):
    model, x = hugging_face("bert", implementation).encoder, torch.randn(1, 5, 16, dtype=torch.float64)
    x[:, 3:] *= 100
    mask = torch.tensor([0, 0, 0, -math.inf, -math.inf], dtype=torch.float64).expand(1, 1, 5, 5)
    with fake_quantize(model, [x[:, :3]]):
        expected = model(x[:, :3])[0]
    with fake_quantize(model, [(x, mask)]):
        assert_near(model(x[:, :3])[0], expected)


def test_a_sources_padding_is_not_taken_from_a_target_of_the_same_length():
    linear, (source, target) = nn.Linear(4, 4).double(), torch.randn(2, 1, 3, 4, dtype=torch.float64)
    target[0, 2] *= 100

    def attend(x, mask):
        return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], mask)

    model = Function(lambda s, t, mask: attend(s, mask) + attend(linear(t), None))
    model.linear, expected = linear, linear(asymmetric(target, target, 8))
    with fake_quantize(model, [(source, target, torch.tensor([[True, True, False]]))], weight_bits=None):
        assert_near(linear(target), expected)


def test_gpt2_conv1d_and_blocks_are_rounded_and_its_tied_embedding_is_not():
    model, ids = hugging_face("gpt2"), torch.randint(3, 50, (2, 6))
    block, seen = model.transformer.h[0], []
    conv, embedding, before = block.attn.c_attn, model.transformer.wte.weight.clone(), snapshot(model)
    x = block.ln_1(F.embedding(ids, embedding) + model.transformer.wpe.weight[:6])
    expected = asymmetric(x, x, 3) @ symmetric(conv.weight, 4) + conv.bias
    with fake_quantize(model, [{"input_ids": ids}], weight_bits=4, activation_bits=3):
        assert_near(conv(x), expected)
        assert_near(model.lm_head.weight, symmetric(embedding, 4))
        assert torch.equal(model.transformer.wte.weight, embedding)
        with model.transformer.ln_f.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            model(ids)
    assert 2 < len(seen[0].unique()) <= 8
    assert model.lm_head.weight is model.transformer.wte.weight and snapshot(model) == before


@pytest.mark.parametrize("failure", [None, "calibration", "body"])
def test_the_model_is_restored_bit_for_bit(failure):
    model = nn.Sequential(nn.BatchNorm1d(5, dtype=torch.float64), encoder(dropout=0.0))
    x = torch.randn(3, 5, 16, dtype=torch.float64)
    before = snapshot(model)

    def use():
        with fake_quantize(model, [x, x[..., :7] if failure == "calibration" else x]) as inside:
            assert inside is model and model.training and snapshot(model) != before
            model[1](x[..., :7] if failure == "body" else x)

    if failure:
        with pytest.raises((AssertionError, RuntimeError), match="dimension"):
            use()
    else:
        use()
    assert snapshot(model) == before


def test_a_model_that_is_already_compiled_is_quantized():
    model, x = nn.Sequential(nn.Linear(6, 5)).double(), torch.randn(4, 6, dtype=torch.float64)
    compiled = torch.compile(model, backend="eager")
    expected = asymmetric(x, x, 3) @ model[0].weight.T + model[0].bias
    plain = compiled(x)
    with fake_quantize(compiled, [x], weight_bits=None, activation_bits=3):
        assert_near(compiled(x), expected)
    assert torch.equal(compiled(x), plain)


def test_zero_weights_and_inputs_stay_zero():
    model, x = nn.Linear(3, 2), torch.zeros(1, 3)
    nn.init.zeros_(model.weight)
    with fake_quantize(model, [x]):
        assert torch.equal(model(x)[0], model.bias)


def test_a_layer_that_calibration_missed_takes_the_range_of_its_input():
    model, x = nn.Linear(3, 3).double(), torch.randn(4, 3, dtype=torch.float64)
    model.spare, model.conv = nn.Linear(3, 3, bias=False).double(), nn.Conv1d(4, 2, 1, bias=False).double()
    rounded = asymmetric(x, x, 3)
    expected = rounded @ symmetric(model.spare.weight, 8).T, symmetric(model.conv.weight, 8)[..., 0] @ rounded
    with fake_quantize(model, [9 * x], activation_bits=3):
        assert_near(model.spare(x), expected[0])
        assert_near(model.conv(x), expected[1])


class Experts(nn.Module):
    """Square matrices, so that no shape tells their inputs from their outputs, beside 2-D parameters."""

    def __init__(self, multiply):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4, 4)), nn.Parameter(torch.randn(4, 4))
        self.multiply = multiply

    def forward(self, x):
        return self.multiply(x, self.weight) + self.bias


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("scheme", ["plain", "production"])
@pytest.mark.parametrize(
    ("multiply", "inputs", "matrix"),
    [
        (lambda x, w: F.linear(x[0], w[2]), 2, (1, 2)),
        (lambda x, w: x @ w, 1, (1, 2)),
        (lambda x, w: w[torch.tensor([3, 3, 0, 1])] @ x, 2, (1, 2)),
        (lambda x, w: torch.einsum("eti,eoi->eto", x, w), 2, (1, 2)),
        (lambda x, w: F.conv1d(x, w), (1, 2), (0, 1, 2)),
        (lambda x, w: F.conv_transpose1d(x, w)[..., :4], (0, 2), (0, 1, 2)),
    ],
    ids=["linear", "matmul", "gathered", "einsum", "convolution", "transposed"],
)
def test_bare_weights_and_their_inputs_are_rounded(multiply, inputs, matrix, scheme, mode):
    experts, x = Experts(multiply).double(), torch.randn(4, 4, 4, dtype=torch.float64)
    x[0, 0, :2] = torch.tensor([-4, 5])
    model = nn.Sequential(experts, nn.Linear(4, 4).double())
    weight, before = symmetric(experts.weight, 3, matrix if scheme == "plain" else inputs), snapshot(model)
    expected = multiply(asymmetric(x, x, 4), weight) + experts.bias
    with fake_quantize(model, [x], weight_bits=3, activation_bits=4, scheme=scheme), mode():
        assert_near(experts(x), expected)
    assert snapshot(model) == before and "forward" not in vars(experts)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_mixtrals_experts_and_router_are_rounded(implementation):
    model, ids = hugging_face("mixtral").float(), torch.randint(3, 50, (2, 6))
    model.set_experts_implementation(implementation)
    block, seen = model.model.layers[0].mlp, []
    with block.experts.register_forward_pre_hook(lambda _, args: seen.extend(args)), torch.no_grad():
        model(ids)
    x, chosen, shares = seen[0].double(), seen[1], seen[2].double()
    up, down = block.experts.gate_up_proj.double(), block.experts.down_proj.double()

    def hidden(x, up):
        gate, value = torch.einsum("ti,tkoi->tko", x, up[chosen]).chunk(2, -1)
        return F.silu(gate) * value

    rounded = asymmetric(hidden(asymmetric(x, x, 4), symmetric(up, 3, 2)), hidden(x, up), 4)
    expected = torch.einsum("tki,tkoi,tk->to", rounded, symmetric(down, 3, 2)[chosen], shares)
    with fake_quantize(model, [ids], weight_bits=3, activation_bits=4, scheme="production"):
        assert_near(block.experts(*seen), expected)
    with fake_quantize(model, [ids], weight_bits=3, activation_bits=None):
        assert "attention_mask" in inspect.signature(model.forward).parameters  # generate looks for it
        logits = block.gate(seen[0])[0]
    assert_near(logits, F.linear(seen[0].double(), symmetric(block.gate.weight.double(), 3)))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_padding_does_not_stretch_the_ranges_of_experts(implementation):
    model, ids = hugging_face("mixtral").float(), torch.arange(5, 12)[None]
    model.set_experts_implementation(implementation)
    mask, alone = torch.arange(7)[None] < 2, ids[:, :2]
    with fake_quantize(model, [alone], activation_bits=4):
        expected = model(alone).logits
    with fake_quantize(model, [{"input_ids": ids, "attention_mask": mask}], activation_bits=4):
        assert_near(model(alone).logits, expected.double())


class Computed(nn.Module):
    """Multiplies by `matrix(self)`."""

    def __init__(self, matrix):
        super().__init__()
        self.full, self.left, self.right = (nn.Parameter(torch.randn(4, 4)) for _ in range(3))
        self.gain, self.matrix = nn.Parameter(torch.randn(4)), matrix
        self.register_buffer("mask", torch.rand(4, 4) > 0.3)

    def forward(self, x):
        return F.linear(x, self.matrix(self))


def written_into_zeros(module):
    matrix = torch.zeros(4, 4, dtype=torch.float64)
    matrix[:2] = module.full[:2]
    return matrix


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "matrix",
    [
        lambda m: m.full * m.mask,
        lambda m: m.full * torch.ones(4, 4).tril() * torch.tensor(0.5),
        lambda m: m.full + m.left @ m.right,
        lambda m: m.gain * F.normalize(m.full),
        lambda m: torch.cat([m.left, m.right]),
        written_into_zeros,
    ],
    ids=["masked", "triangular", "low rank", "normalised", "joined", "written"],
)
def test_a_weight_that_forward_computes_is_rounded(matrix, mode):
    model, x = Computed(matrix).double(), torch.randn(5, 4, dtype=torch.float64)
    expected = asymmetric(3 * x, x, 4) @ symmetric(matrix(model), 3).T
    with fake_quantize(model, [x], weight_bits=3, activation_bits=4), mode():
        assert_near(model(3 * x), expected)


def test_a_parameter_that_the_input_is_written_into_is_no_weight():
    class Memory(Computed):
        def forward(self, x):
            rows = self.left.clone()
            rows[1:] = x
            return rows @ self.full

    model, x = Memory(None).double(), torch.randn(3, 4, dtype=torch.float64)
    expected = torch.cat([model.left[:1], x]) @ symmetric(model.full, 3)
    with fake_quantize(model, [x], weight_bits=3, activation_bits=None):
        assert_near(model(x), expected)


def test_every_call_under_one_autocast_is_rounded():
    model, x = nn.Conv1d(4, 4, 1, bias=False), torch.eye(4)
    with torch.autocast("cpu"), fake_quantize(model, [x], weight_bits=2, activation_bits=None):
        assert [len(model(x).abs().unique()) for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("make", [partial(nn.Linear, 4, 4), partial(nn.Conv1d, 4, 4, 1)])
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        partial(prune.l1_unstructured, name="weight", amount=0.3),
    ],
)
def test_parametrized_and_pruned_weights_are_rounded(wrap, make):
    layer, x = wrap(make(bias=False, dtype=torch.float64)).eval(), torch.randn(4, 4, dtype=torch.float64)
    weight, inputs = symmetric(layer.weight.flatten(1), 3), asymmetric(x, x, 4)
    expected = inputs @ weight.T if isinstance(layer, nn.Linear) else weight @ inputs
    for model in (layer, nn.Sequential(layer)):
        with fake_quantize(model, [x], weight_bits=3, activation_bits=4):
            assert_near(model(x), expected)


def test_the_input_of_a_linear_that_is_read_and_never_called_is_rounded():
    linear, x = nn.Linear(4, 4).double(), torch.randn(5, 4, dtype=torch.float64)
    model = Function(lambda x: F.linear(x, linear.weight[:2]))
    model.linear = linear
    expected = asymmetric(x, x, 4) @ symmetric(linear.weight, 3)[:2].T
    with fake_quantize(model, [x], weight_bits=3, activation_bits=4):
        assert_near(model(x), expected)


def test_an_lstm_is_rounded():
    model, x = nn.LSTM(3, 4, bias=False), torch.randn(3, 2, 3)
    weights = model.weight_ih_l0.double(), model.weight_hh_l0.double()

    def lstm(inputs, weights, visit):
        states, cell = [torch.zeros(2, 4, dtype=torch.float64)], 0
        for step in inputs:
            i, f, g, o = (step @ weights[0].T + visit(states[-1]) @ weights[1].T).chunk(4, 1)
            cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
            states.append(o.sigmoid() * cell.tanh())
        return torch.stack(states[1:])

    seen, rounded = lstm(x.double(), weights, lambda h: h)[:-1], [symmetric(w, 3) for w in weights]
    expected = lstm(asymmetric(x.double(), x, 4), rounded, lambda h: asymmetric(h, seen, 4))
    with fake_quantize(model, [x], weight_bits=3, activation_bits=4), torch.no_grad():
        assert_near(model(x)[0], expected)
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


def test_sink_keys_and_learned_queries_are_no_weights():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries, self.sink_key = nn.Parameter(torch.randn(3, 8)), nn.Parameter(torch.randn(1, 2, 8))
            self.projection = nn.Linear(8, 8)

        def forward(self, x):
            return qa.quiet_attention(self.projection(self.queries)[None, None], x, x, sink_key=self.sink_key)

    model, x = Pooling().double(), torch.randn(1, 1, 5, 8, dtype=torch.float64)
    queries = F.linear(model.queries, symmetric(model.projection.weight, 3), model.projection.bias)
    keys, values = (torch.cat([scale * model.sink_key[None], x], 2) for scale in (1, 0))
    with fake_quantize(model, [x], weight_bits=3, activation_bits=None):
        assert_near(model(x), oracle.attention(queries[None, None], keys, values))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight_bits": 1}, ValueError, "weight_bits must be from 2 to 16, or None, got 1"),
        ({"activation_bits": 32}, ValueError, "activation_bits must be from 2 to 16, or None, got 32"),
        ({"weight_bits": 8.0}, TypeError, "weight_bits must be an integer, got 8.0"),
        ({"scheme": "int8"}, ValueError, "scheme must be 'plain' or 'production', got 'int8'"),
        ({"scheme": "production"}, ValueError, "more than its output head"),
        ({"batches": []}, ValueError, "at least one batch"),
        ({"batches": [torch.full((1, 3), math.nan)]}, ValueError, "finite activations"),
        ({"model": nn.ReLU()}, ValueError, "got a ReLU with none"),
        ({"model": nn.Bilinear(3, 3, 1), "batches": [(torch.ones(3),) * 2]}, ValueError, "cannot be rounded"),
    ],
)
def test_bad_input(changes, error, message):
    arguments = {"model": nn.Linear(3, 3), "batches": [torch.ones(1, 3)], **changes}
    with pytest.raises(error, match=message), fake_quantize(**arguments):
        pass
