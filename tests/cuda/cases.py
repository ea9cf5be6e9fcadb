"""Calls of each operation, on SD's shapes and ragged ones. Each is a function of a `Maker`."""

from dataclasses import replace

import torch

from sdfast.backends import int8
from sdfast.backends.cuda.attention import Attention
from sdfast.backends.cuda.chain import Chain
from sdfast.backends.cuda.filters import pack_layer
from sdfast.backends.cuda.gemm import Gemm
from sdfast.backends.cuda.gemm_problem import BAND
from sdfast.backends.cuda.group_norm import GroupNorm
from sdfast.backends.cuda.layer_norm import LayerNorm
from sdfast.backends.cuda.prompt_attention import PromptAttention
from sdfast.backends.cuda.quantise import QuantiseCells, QuantiseRows
from sdfast.backends.cuda.sampler import SamplerStep
from sdfast.backends.operands import Activation, Attending, Conv, Epilogue, Linear, Norm


class Maker:
    """Seeded tensors that fp16 and bf16 both round, so that a float64 twin holds the very same values."""

    def __init__(self, device, rounding, dtype):
        self.device, self.rounding, self.dtype = device, rounding, dtype
        self.generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(0)

    def __call__(self, *shape, spread=1.0, mean=0.0):
        values = torch.randn(shape, generator=self.generator, device=self.device) * spread + mean
        return values.to(self.rounding).to(self.dtype)

    def floats(self, *shape):
        return self(*shape).to(self.wide)

    @property
    def wide(self):
        return torch.promote_types(self.dtype, torch.float32)

    def weight(self, outputs, *inputs):
        return self(outputs, *inputs, spread=torch.Size(inputs).numel() ** -0.5)

    def norm(self, channels, groups=1):
        return pack_layer(Norm(self(channels, spread=0.3, mean=1), self(channels, spread=0.3), 1e-5, groups))

    def bypass(self, leading, channels, outputs):
        """Its inputs and its weight."""
        return tuple(self(*leading, count) for count in channels), self.weight(
            outputs, sum(channels)
        ) if channels else None


def exact_group_statistics(image):
    """If the bands are runs of pixels."""
    pairs = image.double().view(len(image), -1, BAND, image.shape[-1] // 2, 2)
    return torch.stack([pairs.sum((2, 4)), pairs.square().sum((2, 4))], dim=-1)


def exact_row_statistics(x, strips):
    parts = x.double().tensor_split(strips, dim=-1)
    return torch.stack([torch.stack([part.sum(-1), part.square().sum(-1)], dim=-1) for part in parts])


def linear(rows, inputs, outputs, *, bias=True, geglu=False, residual=False, bypass=(), sums=False, **values):
    def make(new):
        width, (parts, bypass_weight) = outputs * (1 + geglu), new.bypass([rows], bypass, outputs)
        layer = Linear(new.weight(width, inputs), new(width) if bias else None, geglu, bypass=bypass_weight)
        added = new(rows, outputs) if residual else None
        epilogue = Epilogue(parts, residual=added, statistics="rows" if sums else None)
        return Gemm(new(rows, inputs, **values), pack_layer(layer), epilogue)

    return make


def normalised_linear(rows, inputs, outputs, *, strips, geglu=False, **values):
    """The float64 twin keeps the norm and the layer apart, so that folding them is tested too."""

    def make(new):
        width = outputs * (1 + geglu)
        layer, norm = Linear(new.weight(width, inputs), new(width), geglu), new.norm(inputs)
        layer = replace(layer, norm=norm) if new.dtype == torch.float64 else layer.after(norm)
        x = new(rows, inputs, **values)
        return Gemm(x, pack_layer(layer), row_statistics=exact_row_statistics(x, strips).to(new.wide))

    return make


def conv(image, outputs, taps=(3, 3), stride=(1, 1), padding=(1, 1), *, bypass=(), extras=""):
    def make(new):
        layer = Conv(
            new.weight(outputs, *taps, image[-1]), new(outputs), stride, padding, "upsample" in extras
        )
        batch, *size, _ = layer.output_shape(image)
        parts, bypass_weight = new.bypass([batch, *size], bypass, outputs)
        epilogue = Epilogue(
            parts,
            shift=new(batch, 3 * outputs)[:, outputs : 2 * outputs] if "shift" in extras else None,
            silu="silu" in extras,
            scale=new.floats(batch) if "scale" in extras else None,
            residual=new(batch // (1 + ("shared" in extras)), *size, outputs)
            if "residual" in extras
            else None,
            relu="relu" in extras,
            statistics="groups" if "statistics" in extras else None,
        )
        return Gemm(new(*image), pack_layer(replace(layer, bypass=bypass_weight)), epilogue)

    return make


def attention(batch, heads, queries, keys, head, spread=1.5, rising=False, query_batch=None):
    def make(new):
        query, key, value = new(batch, max(queries, keys), 3 * heads * head, spread=spread).chunk(3, dim=-1)
        if rising:  # each doubling is exact, and makes later keys overtake the running maximum
            key = key * 2 ** (4 * torch.arange(key.shape[1], device=key.device) // keys)[:, None]
        return Attention(query[:query_batch, :queries], key[:, :keys], value[:, :keys], heads)

    return make


def prompt_attention(image, heads, head, keys=77, spread=1.5):
    def make(new):
        (batch, *size), width = image, heads * head
        projection = normalised_linear(batch * size[0] * size[1], width, width, strips=2)(new)
        _, key, value = new(batch, keys, 3 * width, spread=spread).chunk(3, dim=-1)
        return PromptAttention(replace(projection, x=projection.x.view(*image, width)), key, value, heads)

    return make


def chain(image, channels=320, heads=0, keys=77, prompts=None):
    """With heads, the one that follows self-attention. The float64 twin keeps its norms apart."""

    def make(new):
        def layer(tiles=1, geglu=False, normalised=False):
            plain = Linear(new.weight(tiles * channels, channels), new(tiles * channels), geglu)
            if normalised:
                norm = new.norm(channels)
                plain = replace(plain, norm=norm) if new.dtype == torch.float64 else plain.after(norm)
            return pack_layer(plain)

        x = new(*image, channels)
        if not heads:
            return Chain(x, layer(), layer(3, normalised=True))
        _, key, value = new(prompts or image[0], keys, 3 * channels, spread=1.5).chunk(3, dim=-1)
        attending = Attending(layer(normalised=True), layer(), key, value, heads)
        return Chain(x, layer(), layer(8, True, True), new(*image, channels, mean=1), attending)

    return make


def group_norm(image, channels, groups=32, silu=True, measured=False, **values):
    def make(new):
        parts = [new(*image, count, **values) for count in channels]
        parts = [Activation(x, exact_group_statistics(x).to(new.wide) if measured else None) for x in parts]
        return GroupNorm(parts, new.norm(sum(channels), groups), silu)

    return make


def layer_norm(rows, channels, **values):
    return lambda new: LayerNorm(new(rows, channels, **values), new.norm(channels))


def sampler_step(images, halves, terms, size, masked=False):
    return lambda new: SamplerStep(
        new(images * halves, *size, 4),
        new.floats(images),
        new.floats(terms, images, *size, 4),
        new.floats(2, 3 + terms)[:, :terms] if masked else new.floats(terms),
        (new.floats(images, *size) / 2).clamp(0, 1) if masked else None,
    )


def in_int8(case):
    """The float64 twin has the same integers, so only the scaling and the output's rounding differ."""

    def make(new):
        call = case(new)
        layer = int8.quantise_layer(replace(call.layer, weight=call.layer.weight.to(new.rounding)))
        layer = replace(layer, peaks=layer.peaks.to(new.dtype), bias=call.layer.bias_or_zeros)
        uneven = (
            call.x.float() * 2 ** new.floats(*call.x.shape[:-1], 1).float().round()
        )  # so that scales differ
        x = (int8.quantise_cells if isinstance(layer, Conv) else int8.quantise_rows)(uneven)
        return replace(call, x=x._replace(scales=x.scales.to(new.wide)), layer=pack_layer(layer))

    return make


def quantise_rows(rows, channels, normalise=False, **values):
    def make(new):
        norm = new.norm(channels)
        return QuantiseRows(
            new(rows, channels, **values), replace(norm, bias=0 * norm.bias) if normalise else None
        )

    return make


def quantise_cells(*shape, **options):
    def make(new):
        call = group_norm(*shape, **options)(new)
        return QuantiseCells(call.parts, call.norm)

    return make


def int8_attention(*shape, **options):
    def make(new):
        call = attention(*shape, **options)(new)
        shared = new(call.keys.shape[-1], spread=8).round()  # by all keys
        return replace(call, keys=(call.keys + shared).to(new.rounding).to(new.dtype), int8=True)

    return make


POINTWISE = (1, 1), (1, 1), (0, 0)
CASES = {
    "linear-64": linear(8192, 320, 320, residual=True, sums=True),
    "linear-interleaved-runs": linear(40_001, 192, 328, residual=True, sums=True),
    "linear-qkv": linear(2048, 640, 1920, bias=False),
    "linear-16": linear(512, 1280, 1280, residual=True, sums=True),
    "linear-sums-ragged": linear(333, 136, 200, sums=True, spread=500),
    "linear-bypass": linear(128, 5120, 1280, bypass=[1280], residual=True),
    "linear-geglu": linear(2048, 320, 1280, geglu=True),
    "linear-geglu-ragged": linear(77, 72, 48, geglu=True, spread=4),
    "linear-ragged": linear(131, 100, 70, residual=True),
    "linear-one-row": linear(1, 8, 8),
    "linear-large-values": linear(300, 640, 96, spread=2000),
    "linear-normalised": normalised_linear(8192, 320, 960, strips=2),
    "linear-normalised-geglu": normalised_linear(1617, 640, 2560, strips=7, geglu=True),
    "linear-normalised-large-mean": normalised_linear(117, 1280, 1280, strips=40, mean=100),
    "linear-normalised-large-squares": normalised_linear(333, 320, 320, strips=1, spread=5000),
    "conv-64": conv((2, 64, 64, 320), 320, extras="shift statistics"),
    "conv-32": conv((2, 32, 32, 640), 640, extras="shared residual statistics"),
    "conv-tiny": conv((1, 128, 200, 64), 64, extras="residual relu"),
    "conv-8": conv((2, 8, 8, 1280), 1280, extras="residual"),
    "conv-skip": conv((2, 16, 16, 640), 640, bypass=[1280, 320]),
    "conv-skip-ragged": conv((3, 9, 13, 40), 72, bypass=[24, 104], extras="shift"),
    "conv-cells-ragged": conv((3, 8, 24, 72), 136, bypass=[24, 104], extras="shift"),
    "conv-cells-past-the-edge": conv((3, 43, 29, 128), 96, bypass=[72], extras="residual statistics"),
    "conv-up-past-the-edge": conv((2, 22, 17, 64), 64, extras="upsample statistics"),
    "conv-winograd": conv((11, 83, 61, 648), 320, extras="residual statistics"),
    "conv-winograd-plain": conv((1, 203, 320, 256), 256),
    "conv-long-runs": conv((5, 104, 120, 128), 128, bypass=[72], extras="residual statistics"),
    "conv-down": conv((2, 65, 97, 320), 320, stride=(2, 2)),
    "conv-up": conv((2, 16, 16, 640), 640, extras="upsample statistics"),
    "conv-up-ragged": conv((3, 5, 7, 64), 40, extras="upsample residual"),
    "conv-in": conv((1, 65, 97, 4), 320, extras="residual"),
    "conv-out": conv((2, 33, 64, 320), 4),
    "conv-hint": conv((1, 104, 72, 3), 16, extras="silu"),
    "conv-steer": conv((6, 9, 13, 320), 320, *POINTWISE, extras="scale residual"),
    "conv-one-pixel": conv((2, 1, 1, 64), 64),
    "conv-patches": conv((2, 48, 32, 3), 96, (16, 16), (16, 16), (0, 0)),
    "conv-oblong": conv((2, 19, 23, 24), 130, (4, 2), (3, 1), (2, 0)),
    "conv-pointwise-strided": conv((2, 9, 9, 64), 64, (1, 1), (2, 2), (1, 1)),
    "attention-40": attention(1, 8, 4096, 4096, 40),
    "attention-80": attention(2, 8, 1024, 1024, 80),
    "attention-160": attention(2, 8, 256, 256, 160),
    "attention-512": attention(1, 1, 1000, 1000, 512),
    "attention-64": attention(3, 5, 197, 197, 64),
    "attention-prompt-40": attention(2, 8, 1617, 77, 40),
    "attention-prompt-80": attention(2, 8, 425, 77, 80),
    "attention-prompt-160": attention(6, 8, 117, 77, 160),
    "attention-shared-queries": attention(6, 8, 130, 77, 40, query_batch=3),
    "attention-long-prompt": attention(2, 8, 300, 231, 40),
    "attention-8": attention(2, 4, 35, 1, 8),
    "attention-16": attention(1, 3, 1, 129, 16),
    "attention-huge-logits": attention(1, 4, 333, 777, 40, spread=10),
    "attention-rising-logits": attention(1, 4, 130, 1100, 40, spread=2, rising=True),
    "attention-rising-logits-80": attention(1, 4, 130, 1100, 80, spread=2, rising=True),
    "group_norm-64": group_norm((2, 64, 64), [320]),
    "group_norm-skip": group_norm((2, 32, 32), [640, 320]),
    "group_norm-measured": group_norm((2, 64, 64), [640, 320], measured=True),
    "group_norm-measured-large-mean": group_norm((3, 40, 32), [320], measured=True, mean=100),
    "group_norm-8": group_norm((2, 8, 8), [1280, 1280]),
    "group_norm-vae": group_norm((1, 256, 200), [128]),
    "group_norm-ragged": group_norm((3, 9, 13), [1280, 640], silu=False),
    "group_norm-narrow": group_norm((1, 5, 3), [32]),
    "group_norm-large-mean": group_norm((2, 65, 33), [320], mean=100),
    "group_norm-large-squares": group_norm((1, 64, 64), [512], spread=5000),
    "layer_norm-320": layer_norm(8192, 320),
    "layer_norm-ragged": layer_norm(77, 72),
    "layer_norm-large-mean": layer_norm(333, 1280, mean=100),
    "layer_norm-large-squares": layer_norm(117, 640, spread=5000),
    "sampler_step-guided": sampler_step(3, 2, 21, (65, 97)),
    "sampler_step-masked": sampler_step(2, 2, 7, (9, 13), masked=True),
    "sampler_step-unguided": sampler_step(1, 1, 2, (1, 3)),
}
WGMMA_CASES = {
    "prompt-40": prompt_attention((5, 64, 64), 8, 40),
    "prompt-80": prompt_attention((2, 32, 32), 8, 80),
    "prompt-160": prompt_attention((30, 8, 24), 8, 160),
    "prompt-fewest-keys": prompt_attention((3, 8, 8), 4, 40, keys=65),
    "prompt-most-keys": prompt_attention((1, 8, 16), 2, 80, keys=80),
}
CHAIN_CASES = {
    "before": chain((2, 64, 64)),
    "before-ragged": chain((3, 51, 51)),
    "after": chain((4, 64, 64), heads=8),
    "after-shared-ragged": chain((2, 45, 45), heads=8, keys=65, prompts=4),
}
INT8_CASES = {
    "linear-qkv": in_int8(linear(2048, 640, 1920)),
    "linear-bypass": in_int8(CASES["linear-bypass"]),
    "linear-geglu": in_int8(CASES["linear-geglu"]),
    "linear-sums-ragged": in_int8(linear(333, 192, 224, residual=True, sums=True)),
    "conv-64": in_int8(CASES["conv-64"]),
    "conv-8": in_int8(CASES["conv-8"]),
    "conv-skip": in_int8(CASES["conv-skip"]),
    "conv-narrow": in_int8(conv((3, 9, 13, 64), 96, bypass=[24, 104], extras="shift")),
    "conv-past-the-edge": in_int8(conv((5, 83, 61, 192), 160, bypass=[72], extras="residual statistics")),
}
QUANTISING_CASES = {
    "rows-320": quantise_rows(8191, 320, normalise=True),
    "rows-large-mean": quantise_rows(117, 1280, normalise=True, mean=100),
    "rows-5120": quantise_rows(333, 5120, spread=5000),
    "rows-64": quantise_rows(5, 64),
    "cells-measured": quantise_cells((2, 64, 64), [640, 320], measured=True),
    "cells-8": quantise_cells((2, 8, 8), [1280, 1280]),
    "cells-ragged": quantise_cells((3, 43, 9), [320], mean=100),
    "cells-large": quantise_cells((1, 200, 136), [128]),
}
INT8_ATTENTION_CASES = {
    "40": int8_attention(2, 8, 1100, 1100, 40),
    "64": int8_attention(1, 5, 1024, 1024, 64),
    "80": int8_attention(2, 3, 130, 1025, 80),
}
