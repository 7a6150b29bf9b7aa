"""Recurrent layers, attention and padding."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import nncov
from tests.support.awkward import Bag, BagWithAttentionMask, BagWithSomeMask, Encoder, Packing, Wired, padded
from tests.support.spy import assert_same, trace_of, values_of

TOKENS = [torch.tensor(ids) for ids in ([4, 9, 2], [7, 7, 1, 3, 5], [8], [6, 2, 2, 11])]


def vectors():
    return [torch.randn(len(ids), 5) for ids in TOKENS]


def one_by_one(values):
    """`values` gives one unpadded input's values by layer."""
    return {name: torch.stack([each[name] for each in values]) for name in values[0]}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [True, False])
def test_recurrent_layers_where_batch_steps_and_width_are_equal(kind, batch_first):
    def flip(x):
        return x if batch_first else x.transpose(0, 1)

    parts = {"rnn": kind(4, 2, bidirectional=True, batch_first=batch_first), "out": nn.Linear(4, 4)}
    model, x = Wired(lambda m, x: {"steps": m.out(m.rnn(flip(x))[0])}, **parts), torch.randn(4, 4, 4)
    steps = flip(model.rnn(flip(x))[0])
    assert_same(values_of(model, x), {"rnn": steps.mean(1), "out": model.out(steps).mean(1)})
    assert_same(values_of(model, x, reduce="last", batch_size=1), {"rnn": steps[:, -1], "out": model.out(steps[:, -1])})
    torch.testing.assert_close(trace_of(model, x), steps.mean(1).detach())


def test_data_with_the_batch_second():
    model = Wired(lambda m, x: m.out(m.rnn(x)[0][-1]), rnn=nn.LSTM(3, 4), out=nn.Linear(4, 2))
    x, y = torch.randn(7, 5, 3), torch.tensor([0, 1, 0, 1, 1])
    expected = {"rnn": model.rnn(x)[0].mean(0), "out": model(x)}
    assert_same(values_of(model, [(x, y)]), expected)
    assert_same(values_of(model, x, batch_axis=1, batch_size=2), expected)
    with pytest.raises(nncov.NncovError, match="batch_axis=1"):
        nncov.measure(model, x)


def test_a_cell_is_a_layer_per_step():
    model = Wired(lambda m, x: m.cell(x[:, 1], m.cell(x[:, 0]))[0], cell=nn.LSTMCell(3, 4))
    x = torch.randn(5, 2, 3)
    assert_same(values_of(model, x), {"cell": model.cell(x[:, 0])[0], "cell#2": model(x)})


@pytest.mark.parametrize("batch_first", [True, False])
def test_attention_is_one_layer(batch_first):
    def attend(m, x):
        x = x if batch_first else x.transpose(0, 1)
        return m.attention(x, x, x)

    model, x = Wired(attend, attention=nn.MultiheadAttention(4, 2, batch_first=batch_first)), torch.randn(4, 4, 4)
    assert_same(values_of(model, x), {"attention": model(x)[0].mean(int(batch_first))})
    assert nncov.layers(model, x).skipped == ()


@pytest.mark.parametrize("sort_itself", [False, True])
def test_packed_sequences(sort_itself):
    model, sentences = Packing(sort_itself), vectors()
    steps = [model.rnn(model.before(s))[0] for s in sentences]
    expected = one_by_one(
        [
            {"before": model.before(s).mean(0), "rnn": h.mean(0), "after": model.after(h).mean(0)}
            for s, h in zip(sentences, steps, strict=True)
        ]
    )
    sizes = torch.tensor([len(s) for s in sentences])
    assert_same(values_of(model, (padded(sentences, 9), sizes)), expected)


def test_a_packed_sequence_as_the_input():
    model, sentences = nn.GRU(5, 3), vectors()
    found = values_of(model, [pack_sequence(sentences, enforce_sorted=False)], reduce="last")
    assert_same(found, {"gru": torch.stack([model(s)[0][-1] for s in sentences])})


@pytest.mark.parametrize(("length", "side"), [(7, "right"), (50, "right"), (7, "left"), (50, "left")])
@pytest.mark.parametrize(
    ("how", "reduce"), [("mean", lambda v: v.mean(0)), ("max", lambda v: v.amax(0)), ("last", lambda v: v[-1])]
)
@pytest.mark.parametrize("route", ["padding_idx", "attention_mask", "integer mask", "function"])
def test_padding_never_counts(length, side, how, reduce, route):
    ids = padded(TOKENS, length, side)
    model, data, options = {
        "padding_idx": (Bag(padding_idx=0), ids, {}),
        "attention_mask": (BagWithAttentionMask(), {"input_ids": ids, "attention_mask": (ids != 0).long()}, {}),
        "integer mask": (BagWithSomeMask(), (ids, (ids != 0).long()), {}),
        "function": (Bag(), ids, {"mask": lambda ids: ids != 0}),
    }[route]
    alone = [{"token": reduce(model.token(model.embed(s))), "out": Bag.forward(model, s[None])[0]} for s in TOKENS]
    assert_same(values_of(model, data, reduce=how, **options), one_by_one(alone))


@pytest.mark.parametrize("true_is_real", [True, False])
def test_a_boolean_mask_is_read_from_its_longest_row_or_warned_of(true_is_real):
    model, ids = BagWithSomeMask(), padded(TOKENS, 5)
    expected = torch.stack([model.token(model.embed(s)).mean(0) for s in TOKENS])
    assert_same(values_of(model, (ids, (ids != 0) == true_is_real), layers="token"), {"token": expected})
    longer = padded(TOKENS, 8)
    assert "Padding is counted" in nncov.measure(model, (longer, (longer != 0) == true_is_real)).warnings[0]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_through_a_convolution(side):
    parts = {"embed": nn.Embedding(20, 4, padding_idx=0), "conv": nn.Conv1d(4, 3, 2)}
    model, sentences = Wired(lambda m, x: m.conv(m.embed(x).mT).amax(2), **parts), [s for s in TOKENS if len(s) > 1]
    expected = torch.stack([model.conv(model.embed(s).T).mean(1) for s in sentences])
    assert_same(values_of(model, padded(sentences, 11, side)), {"conv": expected})


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(("length", "side"), [(5, "right"), (50, "right"), (7, "left")])
def test_transformer_encoder_equals_its_unfused_arithmetic(batch_first, length, side):
    model, sentences = Encoder(batch_first).eval(), vectors()

    def by_hand(sentence):
        h = model.project(sentence)
        found = {"project": h}
        for number, layer in enumerate(model.encoder.layers):
            name = f"encoder.layers.{number}"
            found[f"{name}.self_attn"] = layer.self_attn(h, h, h)[0]
            h = layer.norm1(h + found[f"{name}.self_attn"])
            found[f"{name}.linear1"] = layer.linear1(h)
            found[f"{name}.linear2"] = layer.linear2(found[f"{name}.linear1"].relu())
            h = layer.norm2(h + found[f"{name}.linear2"])
        return {**{name: v.mean(0) for name, v in found.items()}, "out": model.out(h.mean(0))}

    assert_same(values_of(model, padded(sentences, length, side)), one_by_one(list(map(by_hand, sentences))))


def test_a_decoder_does_not_take_the_encoders_mask():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.core = nn.Transformer(5, 1, 1, 1, 6, batch_first=True)

        def forward(self, source, target):
            padding = (source == 0).all(-1)
            return self.core(source, target, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    with pytest.warns(UserWarning, match="nested_tensor"):
        model = Translator()
    sentences, target = vectors(), torch.randn(4, 6, 5)
    alone = [values_of(model, (s[None], t[None])) for s, t in zip(sentences, target, strict=True)]
    expected = {name: torch.cat([each[name] for each in alone]) for name in alone[0]}
    assert_same(values_of(model, (padded(sentences, 6), target)), expected)


def test_reduce_none_refuses_padding():
    with pytest.raises(nncov.NncovError, match="padding"):
        nncov.measure(Bag(padding_idx=0), padded(TOKENS, 7), reduce="none")


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("target_length", [6, 7])
def test_an_encoder_and_its_decoder_each_have_their_own_padding(family, target_length):
    from transformers import AutoConfig, AutoModel

    sizes = {"vocab_size": 20, "d_model": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"decoder_layers": 1, "decoder_attention_heads": 2} if family == "bart" else {"num_decoder_layers": 1}
    model = AutoModel.from_config(AutoConfig.for_model(family, **sizes))
    sources, targets = [ids + 2 for ids in TOKENS], [ids + 3 for ids in TOKENS[::-1]]
    alone = [
        values_of(model, {"input_ids": source[None], "decoder_input_ids": target[None]})
        for source, target in zip(sources, targets, strict=True)
    ]
    source, target = padded(sources, 6), padded(targets, target_length)
    batch = {"input_ids": source, "attention_mask": source > 0}
    batch |= {"decoder_input_ids": target, "decoder_attention_mask": target > 0}
    assert_same(values_of(model, batch), {name: torch.cat([one[name] for one in alone]) for name in alone[0]})
