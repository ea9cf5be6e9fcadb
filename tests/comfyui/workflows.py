"""Workflows that can be built with our nodes or without, and posted to ComfyUI's own server."""

import json
from collections import Counter
from itertools import count

import torch
from comfyui_server import Workflow, output

_SEEDS = count(1)  # so that ComfyUI's cache answers no test


class Side:
    """Adds one picture's nodes to a workflow, with ours if it has a `precision`."""

    def __init__(self, workflow, seed, precision=None):
        self.add, self._seed, self._precision, self._loaders = workflow.add, seed, precision, workflow
        self.width = 768

    def load(self, kind, **inputs):
        """Both sides share a loader, as they would in a user's workflow."""
        node = {"class_type": kind, "inputs": inputs}
        known = [[name, 0] for name, each in self._loaders.items() if each == node]
        return known[0] if known else self.add(kind, **inputs)

    def fast(self, kind, **inputs):
        precision = {} if kind == "SdfastVAE" else {"precision": self._precision}
        return self.add(kind, **inputs, **precision) if self._precision else next(iter(inputs.values()))

    def checkpoint(self, name="sd15"):
        loader = self.load("CheckpointLoaderSimple", ckpt_name=f"{name}.safetensors")
        self.vae, self.width = self.fast("SdfastVAE", vae=output(loader, 2)), 2048 if name == "sdxl" else 768
        return loader

    def model(self, name="sd15"):
        return self.fast("SdfastModel", model=self.checkpoint(name))

    def lora(self, model, name, strength):
        return self.add(
            "LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=strength
        )

    def text(self, seed, tokens=77):
        return self.add("RandomText", seed=seed, tokens=tokens, width=self.width)

    def image(self, name="first"):
        return self.load("LoadImage", image=f"{name}.png")

    def control(self, name="scribble", fast=True):
        loader = self.load("ControlNetLoader", control_net_name=f"{name}.safetensors")
        return self.fast("SdfastControlNet", control_net=loader) if fast else loader

    def steer(self, control, conds=None, image=None, strength=1.0, start=0.0, end=1.0):
        positive, negative = conds or (self.text(1), self.text(2))
        inputs = {"control_net": control, "image": image or self.image(), "strength": strength}
        inputs |= {"positive": positive, "negative": negative, "start_percent": start, "end_percent": end}
        applied = self.add("ControlNetApplyAdvanced", **inputs)
        return applied, output(applied, 1)

    def empty(self, width=64, height=64, batch=1):
        return self.add("EmptyLatentImage", width=width, height=height, batch_size=batch)

    def sample(self, model, conds=None, latent=None, **settings):
        positive, negative = conds or (self.text(1), self.text(2))
        inputs = {"model": model, "positive": positive, "negative": negative, "seed": self._seed, "steps": 3}
        inputs |= {"cfg": 4, "sampler_name": "euler", "scheduler": "normal", "denoise": 1} | settings
        return self.add("KSampler", latent_image=latent or self.empty(), **inputs)

    def draw(self, *arguments, **settings):
        return self.add("VAEDecode", samples=self.sample(*arguments, **settings), vae=self.vae)


def scribble(side):
    return side.draw(side.model(), side.steer(side.control()))


def loras_before_and_after(side):
    model = side.fast("SdfastModel", model=side.lora(side.checkpoint(), "ink", 0.7))
    return side.draw(side.lora(model, "oil", -0.5), sampler_name="dpmpp_2m", scheduler="karras")


def changed_lora(side):
    return side.draw(side.lora(side.model(), "ink", 0.3), sampler_name="euler_ancestral", cfg=1)


def controlnets_with_ranges(side):
    model, conds = side.model(), side.steer(side.control(), strength=0.6, end=0.5)
    conds = side.steer(side.control("depth"), conds, side.image("second"), strength=1.3, start=0.3)
    return side.draw(model, side.steer(side.control(), conds, side.image("second"), 0.2), steps=4)


def odd_size_and_batch(side):
    images = side.add("ImageBatch", image1=side.image(), image2=side.image("second"))
    return side.draw(side.model(), side.steer(side.control(), image=images), side.empty(72, 40, batch=3))


def two_hints_for_one_picture(side):
    images = side.add("ImageBatch", image1=side.image(), image2=side.image("second"))
    return side.draw(side.model(), side.steer(side.control(), image=images))


def masked_img2img(side):
    model, latent = side.model(), side.add("VAEEncode", pixels=side.image(), vae=side.vae)
    latent = side.add("SetLatentNoiseMask", samples=latent, mask=output(side.image("second"), 1))
    return side.draw(model, latent=latent, denoise=0.6)


def nine_channels(side):
    model, (positive, negative) = side.model("inpainting"), side.steer(side.control())
    inputs = {"pixels": side.image(), "mask": output(side.image("second"), 1), "noise_mask": True}
    masked = side.add(
        "InpaintModelConditioning", positive=positive, negative=negative, vae=side.vae, **inputs
    )
    return side.draw(model, (masked, output(masked, 1)), output(masked, 2))


def areas(side):
    """Of one size, so that ComfyUI puts their different latents in one batch."""
    model, size = side.model(), {"width": 64, "height": 64, "y": 0, "strength": 1}
    left, right = (side.add("ConditioningSetArea", conditioning=side.text(x), x=x, **size) for x in (0, 32))
    both = side.add("ConditioningCombine", conditioning_1=left, conditioning_2=right)
    return side.draw(model, side.steer(side.control(), (both, side.text(2))), side.empty(96, 64))


def unequal_prompts(side):
    model = side.model()
    latent = side.sample(model, (side.text(1, 154), side.text(2)))  # ComfyUI repeats the shorter one
    return side.draw(model, (side.text(1, 462), side.text(2)), latent, denoise=0.5)  # and here it cannot


def v_prediction(side):
    return side.draw(
        side.add("ModelSamplingDiscrete", model=side.model(), sampling="v_prediction", zsnr=False)
    )


def two_checkpoints(side):
    latent = side.sample(side.model("sdxl"))
    return side.draw(side.model(), latent=latent, denoise=0.5)


def merged_checkpoints(side):
    other = side.lora(side.checkpoint(), "oil", 1)
    return side.draw(side.add("ModelMergeSimple", model1=side.model(), model2=other, ratio=0.4))


def union_modes(side):
    from tools.comfy_models import SIZES

    model, loader = side.model("sdxl"), side.load("UnionLoader", sizes=json.dumps(SIZES["small-sdxl"]))
    union = side.fast("SdfastControlNet", control_net=loader)
    images = side.add("ImageBatch", image1=side.image(), image2=side.image("second"))
    conds = side.steer(side.add("SetUnionControlNetType", control_net=union, type="depth"), image=images)
    conds = side.steer(
        side.add("SetUnionControlNetType", control_net=union, type="auto"), conds, strength=0.5
    )
    return side.draw(model, conds, side.empty(batch=2), steps=2)


def ip_adapter(side):
    model = side.add("Reference", model=side.model(), weight=0.3)
    return side.draw(model, side.steer(side.control()), side.empty(56, 72))


def ip_adapter_on_sdxl(side):
    return side.draw(side.add("Reference", model=side.model("sdxl"), weight=0.3), latent=side.empty(56, 72))


def tiled_vae(side):
    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
    model = side.model()
    latent = side.sample(model, latent=side.add("VAEEncodeTiled", pixels=side.image(), vae=side.vae, **tiles))
    return side.add("VAEDecodeTiled", samples=latent, vae=side.vae, **tiles)


def freeu(side):
    model = side.add("FreeU_V2", model=side.model(), b1=1.3, b2=1.4, s1=0.9, s2=0.2)
    return side.draw(side.lora(model, "ink", 1), side.steer(side.control()))


def pag(side):
    model = side.add("PerturbedAttentionGuidance", model=side.lora(side.model(), "ink", 1), scale=2)
    return side.draw(model, side.steer(side.control()))


def hooks(side):
    model, strengths = side.model(), {"strength_model": 1, "strength_clip": 0}
    hook = side.add("CreateHookLora", lora_name="ink.safetensors", **strengths)
    inputs = {"cond_NEW": side.text(1), "strength": 1, "set_cond_area": "default", "hooks": hook}
    return side.draw(model, (side.add("ConditioningSetProperties", **inputs), side.text(2)))


def mixed_controlnets(side):
    model, conds = side.model(), side.steer(side.control(), strength=0.5)
    conds = side.steer(side.control("depth", fast=False), conds, side.image("second"))
    return side.draw(model, side.steer(side.control(), conds, side.image("second"), strength=0.7))


SUPPORTED = [
    scribble,
    loras_before_and_after,
    changed_lora,
    controlnets_with_ranges,
    odd_size_and_batch,
    two_hints_for_one_picture,
    masked_img2img,
    areas,
    unequal_prompts,
    v_prediction,
    merged_checkpoints,
    ip_adapter,
    tiled_vae,
    nine_channels,
    two_checkpoints,
    union_modes,
    ip_adapter_on_sdxl,
]


def pictures(server, folder, build, precisions):
    """One for each precision, from one workflow, and the calls that they took together."""
    workflow, seed = Workflow(), next(_SEEDS)
    paths = [folder / f"{number}.pt" for number in range(len(precisions))]
    for path, precision in zip(paths, precisions, strict=True):
        workflow.add("Keep", images=build(Side(workflow, seed, precision)), path=str(path))
    server.run(workflow)
    return [torch.load(path) for path in paths], Counter(server.report(workflow)["calls"])
