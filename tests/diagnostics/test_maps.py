"""`attention_maps` gives the weights that attention really applied, and draws them."""

import io
import math

import pytest
import torch
from torch import nn

from quiet_attention import QuietAttention, convert, quiet_attention, quiet_varlen_attention
from quiet_attention.diagnostics import attention_maps
from tests.support import oracle
from tests.support.modules import encoder, sample
from tests.support.oracle import assert_near


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.parametrize("sink", [-math.inf, 0.5])
def test_a_stock_or_converted_encoder(sink):
    model, x, padding = encoder(), sample(), torch.arange(5) >= torch.tensor([[3], [5]])
    maps = attention_maps(model if sink < 0 else convert(model, sink=sink), x, src_key_padding_mask=padding)
    first = model.layers[0].self_attn
    q, k, _ = (
        nn.functional.linear(x, first.in_proj_weight, first.in_proj_bias)
        .view(2, 5, 3, 2, 4)
        .permute(2, 0, 3, 1, 4)
    )
    assert list(maps) == ["layers.0.self_attn", "layers.1.self_attn"]
    assert_near(maps["layers.0.self_attn"], oracle.weights(q, k, ~padding[:, None, None], sink=sink))
    assert list(attention_maps(model, x, layers=["layers.1"])) == ["layers.1.self_attn"]


def test_written_out_attention_blocks_of_queries_repeats_and_documents():
    x, offsets = torch.randn(1, 2, 200, 4), torch.tensor([0, 150, 200])
    maps = attention_maps(
        Call(lambda x: ((x @ x.mT / 2).softmax(-1) @ x, quiet_attention(x, x, x, window=(3, 0)))), x
    )
    assert_near(
        [maps[""], maps["#2"]], [oracle.weights(x, x, sink=-math.inf), oracle.weights(x, x, window=(3, 0))]
    )
    packed = Call(lambda x: quiet_varlen_attention(x, x, x, offsets, offsets, 150, 150))
    same = torch.block_diag(torch.ones(150, 150), torch.ones(50, 50)).bool()
    assert_near(attention_maps(packed, x[0].transpose(0, 1))[""], oracle.weights(x, x, same))


def test_a_request_that_is_too_large_is_refused_at_the_first_attention():
    ran = []
    attend = lambda x: ran.append(1) or quiet_attention(x, x, x, window=(1, 0))  # noqa: E731
    with pytest.raises(ValueError, match=r"2 GiB, got about 3.0: ask for fewer layers, as by layers=\['0'\]"):
        attention_maps(nn.Sequential(*(Call(attend) for _ in range(3))), torch.zeros(1, 1, 2**14, 1))
    assert len(ran) == 1


def test_the_plot_has_a_column_for_the_sink_and_labels_that_stay_text():
    pytest.importorskip("matplotlib")
    x, tokens = torch.zeros(1, 3, 8), ["$a", "$\\bad{$", "_c"]
    maps = attention_maps(QuietAttention(8, 2, batch_first=True, sink=math.log(2)), x, x, x)
    figure = maps.plot(tokens=tokens)
    figure.savefig(io.BytesIO())
    assert len(figure.axes) == 2 and [x.get_text() for x in figure.axes[0].get_xticklabels()] == [
        "sink",
        *tokens,
    ]
    assert_near(torch.tensor(figure.axes[0].images[0].get_array()), torch.tensor([[0.4, 0.2]] * 3))
    for options, message in [
        ({"name": "x"}, "name must"),
        ({"index": 1}, "1 rows"),
        ({"tokens": ["a"]}, "3 keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            maps.plot(**options)


def test_a_vision_model_is_drawn_over_its_patches():
    pytest.importorskip("matplotlib")

    def attend(image):
        x = nn.functional.pad(nn.functional.avg_pool2d(image, 4).flatten(2).mT, (0, 0, 1, 0), value=1.0)[
            :, None
        ]
        return quiet_attention(x, x, x)

    maps = attention_maps(Call(attend), torch.randn(2, 3, 8, 12))
    drawn = maps.plot(index=1).axes[0].images[1].get_array()
    assert_near(torch.tensor(drawn), maps[""][1, 0, 0, 1:].view(2, 3))


def test_no_attention_is_an_error():
    with pytest.raises(ValueError, match="got none in a Linear"):
        attention_maps(nn.Linear(2, 2), torch.zeros(2))
