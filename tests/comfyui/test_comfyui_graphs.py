"""Graphs and memory, with ComfyUI in this process and a stand-in for CUDA graphs."""

import gc
import weakref
from functools import partial

import pytest
import torch
from recording import Tape

from sdfast.backends import recorder
from sdfast.backends.pytorch import TorchBackend
from sdfast.backends.recorder import Recorder
from sdfast.comfyui.recorder import PieceRecorder
from sdfast.errors import KernelError


class Host:
    """What ComfyUI's loaders and KSampler do."""

    def __init__(self, files):
        import comfy.controlnet
        import comfy.sample
        import comfy.sd

        from sdfast.comfyui import card, control, notices, packed, sampling

        self.comfy, self.manager, self.folder = comfy, comfy.model_management, files / "models"
        self.fast_model, self.fast_control = sampling.accelerate_model, control.accelerate_control
        self.packed = packed
        card.card_of.cache_clear()
        notices.tell.cache_clear()
        self.card = card.card_of(torch.device("cpu"))

    def model(self, name="sd15", **options):
        path = str(self.folder / "checkpoints" / f"{name}.safetensors")
        load = self.comfy.sd.load_checkpoint_guess_config
        return load(path, output_vae=False, output_clip=False, model_options=options)[0]

    def control(self, name="scribble", **options):
        path = str(self.folder / "controlnet" / f"{name}.safetensors")
        return self.comfy.controlnet.load_controlnet(path, model_options=options)

    def with_lora(self, model, strength=1):
        lora = self.comfy.utils.load_torch_file(str(self.folder / "loras" / "ink.safetensors"))
        return self.comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]

    def sample(self, model, control=None, seed=0, strength=1.0, callback=None):
        """Each seed has its own noise, prompts and hint."""
        generator = torch.Generator().manual_seed(seed)
        hint, noise = (
            torch.rand(1, 3, 64, 48, generator=generator),
            torch.randn(1, 4, 8, 6, generator=generator),
        )
        extra = {"control": control.copy().set_cond_hint(hint, strength)} if control else {}
        conds = [[[text, extra]] for text in torch.randn(2, 1, 77, 768, generator=generator)]
        return self.comfy.sample.sample(
            model, noise, 2, 3, "euler", "normal", *conds, noise * 0, callback=callback, disable_pbar=True
        )

    def loaded(self):
        """The names of the networks that the memory manager counts, ours in capitals."""
        return sorted(
            type(each.networks[0]).__name__.upper()
            if isinstance(each, self.packed.Packed)
            else type(each.model).__name__
            for each in self.manager.loaded_models()
            if each.loaded_size()
        )


@pytest.fixture
def host(files, monkeypatch):
    monkeypatch.setenv("SDFAST_COMFYUI_BACKEND", "torch")
    monkeypatch.setattr(recorder, "recorder_for", Recorder)
    monkeypatch.setattr(PieceRecorder, "_begin_capture", lambda _: Tape().__enter__())
    monkeypatch.setattr(
        PieceRecorder, "_end_capture", lambda _, tape: tape.__exit__(None, None, None) or tape.replay
    )
    host = Host(files)
    with torch.inference_mode():
        yield host
        host.manager.unload_all_models()


def apart(latents, reference):
    return ((latents - reference).norm() / reference.norm()).item()


@pytest.mark.parametrize("nodes", [("model", "control"), ("model",), ("control",)], ids="+".join)
def test_one_recording_serves_new_prompts_hints_and_strengths(host, nodes):
    model, control = host.model(), host.control()
    fast_model = host.fast_model(model, "exact") if "model" in nodes else model
    fast_control = host.fast_control(control, "exact") if "control" in nodes else control
    for seed, strength in [(0, 1.0), (1, 0.4)]:
        reference = host.sample(model, control, seed, strength)
        assert apart(host.sample(fast_model, fast_control, seed, strength), reference) < 1e-5
    assert host.card.graphs.recordings == 1 + ("control" in nodes)  # the step, and the hint
    assert apart(host.sample(model, control, 1), reference) > 1e-3


@pytest.mark.parametrize(("short_of_memory", "recordings"), [(False, 2), (True, 0)])
def test_a_patch_is_called_once_a_step_with_graphs_or_without(host, monkeypatch, short_of_memory, recordings):
    monkeypatch.setattr(host.card, "_lacks", lambda size: short_of_memory)
    calls = []

    def attend(query, key, value, extra, weight):
        calls.append(extra["sigmas"].item())  # as IP-Adapter's does, which no graph could
        return query * weight + (key + value).mean(1, keepdim=True) / (1 + calls[-1])

    model, control = host.model(), host.control()
    for seed, weight in enumerate([0.5, 2]):
        patched = model.clone()
        for block in [("input", 1), ("middle", 0), ("output", 2), ("output", 3)]:
            patched.set_model_attn2_replace(partial(attend, weight=weight), *block)
        reference, theirs = host.sample(patched, control, seed), calls.copy()
        calls.clear()
        ours = host.sample(host.fast_model(patched, "exact"), host.fast_control(control, "exact"), seed)
        assert apart(ours, reference) < 1e-5 and calls == theirs and len(calls) == 8
        calls.clear()
    assert host.card.graphs.recordings == recordings


def test_half_precision_is_as_close_to_float32_as_comfyuis_own(host):
    reference = host.sample(host.model(), host.control())
    model, control = host.model(dtype=torch.float16), host.control(dtype=torch.float16)
    model.add_object_patch("manual_cast_dtype", None)  # a CPU would otherwise compute in float32
    control.manual_cast_dtype = None
    ours = host.sample(host.fast_model(model, "exact"), host.fast_control(control, "exact"))
    assert host.loaded().count("UNET") == host.loaded().count("CONTROLNET") == 1
    assert 1e-5 < apart(ours, reference) < 2 * apart(host.sample(model, control), reference)


def test_only_our_copy_is_loaded_and_unloading_frees_it_at_once(host):
    model, control = host.fast_model(host.model(), "exact"), host.fast_control(host.control(), "exact")
    first = host.sample(model, control)
    assert host.loaded() == ["CONTROLNET", "UNET"]
    ours = host.packed.packed_for(model, "diffusion_model")
    assert 0.95 < ours.loaded_size() / model.model_size() < 1.15
    held = [weakref.ref(x) for x in (ours.networks[0], ours.networks[0].conv_in.weight)]
    gc.disable()
    try:
        host.manager.unload_all_models()
        assert not any(each() is not None for each in held) and len(host.card.graphs) == 0
    finally:
        gc.enable()
    assert host.loaded() == []
    assert torch.equal(host.sample(model, control), first)


def test_ten_checkpoints_in_turn_leave_nothing(host, caplog):
    control, held = host.fast_control(host.control(), "exact"), []
    for _ in range(10):
        model = host.fast_model(host.with_lora(host.model()), "exact")
        host.sample(model, control)
        held += map(weakref.ref, (model.model, *host.packed.packed_for(model, "diffusion_model").networks))
        assert host.loaded() == ["CONTROLNET", "UNET"]
        del model
        gc.collect()  # as ComfyUI does between prompts
    assert not any(each() for each in held)
    assert host.loaded() == ["CONTROLNET"] and len(host.card.graphs) == 1  # which embeds its hint
    assert "leak" not in caplog.text


def test_a_lora_in_comfyuis_loaded_copy_does_not_reach_ours(host):
    model = host.model()
    plain, half = host.sample(model), host.sample(host.with_lora(model, 0.5))
    host.sample(strong := host.with_lora(model))
    assert apart(host.sample(host.fast_model(model, "exact")), plain) < 1e-5
    assert apart(host.sample(host.with_lora(host.fast_model(model, "exact"), 0.5)), half) < 1e-5
    assert apart(host.sample(strong), half) > 1e-3


def test_a_model_that_does_not_fit_is_left_to_comfyui(host, monkeypatch, caplog):
    model, control = host.model(), host.control()
    reference = host.sample(model, control)
    host.manager.unload_all_models()
    monkeypatch.setattr(host.manager, "minimum_inference_memory", lambda: 1e15)
    ours = host.sample(host.fast_model(model, "exact"), host.fast_control(control, "exact"))
    assert torch.equal(ours, reference) and host.loaded() == ["BaseModel", "ControlNet"]
    assert caplog.text.count("does not fit") == 2


def test_being_unloaded_in_the_middle_of_a_run_changes_nothing(host):
    from comfy.model_sampling import V_PREDICTION, ModelSamplingDiscrete

    model, control = host.with_lora(host.model()), host.control()
    sampling = type("Sampling", (ModelSamplingDiscrete, V_PREDICTION), {})
    model.add_object_patch("model_sampling", sampling(model.model.model_config))
    reference = host.sample(model, control)
    fast = host.fast_model(model, "exact"), host.fast_control(control, "exact")
    assert apart(host.sample(*fast, callback=lambda *_: host.manager.unload_all_models()), reference) < 1e-5


@pytest.mark.parametrize("error", [KernelError("no compiler"), torch.OutOfMemoryError()], ids=repr)
def test_a_failure_of_the_kernels_leaves_the_run_to_comfyui(host, monkeypatch, caplog, error):
    def fail(*_, **__):
        raise error

    model, control = host.with_lora(host.model()), host.control()
    monkeypatch.setattr(TorchBackend, "group_norm", fail)
    ours = host.sample(host.fast_model(model, "exact"), host.fast_control(control, "exact"))
    assert torch.equal(ours, host.sample(model, control))
    assert caplog.text.count("the UNet runs on ComfyUI's code") == 1
    assert caplog.text.count("the ControlNet runs on ComfyUI's code") == 1


def test_a_device_without_kernels_is_left_to_comfyui(host, monkeypatch, caplog):
    monkeypatch.delenv("SDFAST_COMFYUI_BACKEND")
    model = host.model()
    for _ in range(2):
        assert torch.equal(host.sample(host.fast_model(model, "exact")), host.sample(model))
    assert caplog.text.count("not on an NVIDIA GPU") == 1


def seamless(model):
    model.model.diffusion_model.input_blocks[0][0].padding_mode = "circular"


def hooked(model):
    model.model.diffusion_model.middle_block.register_forward_hook(lambda *arguments: arguments[-1] * 2)
    model.model.diffusion_model.out.register_forward_hook(lambda *arguments: arguments[-1] * 2)


def replaced(model):
    model.add_object_patch("diffusion_model.out.1", torch.nn.ReLU())


def wrapped(model):
    model.add_wrapper("diffusion_model", lambda executor, *args, **kwargs: executor(*args, **kwargs) * 2)


def overridden(model):
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda _, q, *a, **k: q


@pytest.mark.parametrize("change", [seamless, hooked, replaced, wrapped, overridden])
def test_what_a_node_changes_after_the_first_run_is_noticed(host, caplog, change):
    fast = host.fast_model(host.model(), "exact")
    before = host.sample(fast)
    change(fast)
    after = host.sample(fast)
    fast.remove_wrappers_with_key("outer_sample", "sdfast")
    assert torch.equal(after, host.sample(fast)) and apart(after, before) > 1e-3
    assert caplog.text.count("the UNet runs on ComfyUI's code") == 1


def test_a_sampler_that_calls_the_unet_itself_finds_the_loras(host):
    def guide(arguments):
        text = torch.ones(1, 77, 768)
        return arguments["model"].apply_model(arguments["input"], arguments["sigma"], c_crossattn=text)

    model = host.with_lora(host.model())
    model.set_model_sampler_post_cfg_function(lambda arguments: arguments["denoised"] + guide(arguments))
    reference = host.sample(model)
    host.sample(other := host.with_lora(model))  # a clone, whose LoRAs would take the place of ours
    assert apart(host.sample(host.fast_model(model, "exact")), reference) < 1e-5
    assert other not in host.manager.loaded_models()


def test_a_model_of_another_family_is_named(host):
    from sdfast.readers.support import Unsupported

    class Flux(torch.nn.Module):
        pass

    holder = torch.nn.ModuleDict({"diffusion_model": Flux()})
    patcher = host.comfy.model_patcher.ModelPatcher(holder, torch.device("cpu"), torch.device("cpu"))
    with pytest.raises(Unsupported, match="it is a Flux"):
        host.packed.packed_for(patcher, "diffusion_model")


def test_a_vae_with_sixteen_channels_and_no_mixing_is_right_too(host):
    from sdfast.comfyui.vae import accelerate_vae
    from tools import comfy_models

    weights = comfy_models.vae(torch.Generator().manual_seed(0), channels=16)
    vae = host.comfy.sd.VAE({name: each for name, each in weights.items() if "quant_conv" not in name})
    fast, pixels = accelerate_vae(vae), torch.rand(1, 32, 24, 3)
    fast.decode(fast.encode(1 - pixels))
    ours = fast.decode(fast.encode(pixels))
    assert host.card.graphs.recordings == 2
    assert host.loaded() == ["ENCODER"]
    assert apart(ours, vae.decode(vae.encode(pixels))) < 1e-4


def test_taesd_is_left_to_comfyui(host, caplog):
    from comfy.taesd.taesd import TAESD

    from sdfast.comfyui.vae import accelerate_vae

    vae = host.comfy.sd.VAE({name: torch.rand_like(x) / 500 for name, x in TAESD().state_dict().items()})
    latents = torch.randn(1, 4, 4, 4)
    assert torch.equal(accelerate_vae(vae).decode(latents), vae.decode(latents))
    assert "the VAE runs on ComfyUI's code, because it is a TAESD" in caplog.text


def test_pooled_residuals_are_pooled(host):
    model, control = host.model(), host.control()
    plain, control.global_average_pooling = host.sample(model, control), True
    ours = host.sample(host.fast_model(model, "exact"), host.fast_control(control, "exact"))
    assert apart(ours, host.sample(model, control)) < 1e-5 < 1e-3 < apart(ours, plain)


def test_a_large_jobs_graphs_end_with_its_run(host, monkeypatch):
    model = host.fast_model(host.model(), "exact")
    host.sample(model)
    assert len(host.card.graphs) == 1
    monkeypatch.setattr("sdfast.comfyui.card.KEPT_BETWEEN_RUNS", 1)
    host.sample(model)
    assert len(host.card.graphs) == 0
