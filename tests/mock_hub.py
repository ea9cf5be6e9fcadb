"""A model hub on loopback, holding tiny weights in the layout of the repositories that sd15 and live name.

The configs have the keys and values that diffusers 0.6 and transformers 4 wrote, and weights have the names
of that time. Only the sizes are replaced.
"""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import torch
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import save_file
from transformers import CLIPConfig

from sdfast.models.random.weights import random_taesd

BASE = "stable-diffusion-v1-5/stable-diffusion-v1-5"
CONTROLNET = "lllyasviel/control_v11p_sd15_scribble"
LCM_LORA = "latent-consistency/lcm-lora-sdv1-5"
TAESD = "madebyollin/taesd"
COMMIT = "0123456789" * 4

_ENCODER = {
    "act_fn": "silu",
    "attention_head_dim": 8,
    "block_out_channels": [320, 640, 1280, 1280],
    "cross_attention_dim": 768,
    "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
    "downsample_padding": 1,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "in_channels": 4,
    "layers_per_block": 2,
    "mid_block_scale_factor": 1,
    "norm_eps": 1e-5,
    "norm_num_groups": 32,
}
CONFIGS = {
    "unet": {
        "_class_name": "UNet2DConditionModel",
        "_diffusers_version": "0.6.0",
        **_ENCODER,
        "center_input_sample": False,
        "out_channels": 4,
        "sample_size": 64,
        "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
    },
    "controlnet": {
        "_class_name": "ControlNetModel",
        "_diffusers_version": "0.16.0.dev0",
        **_ENCODER,
        "conditioning_embedding_out_channels": [16, 32, 96, 256],
        "controlnet_conditioning_channel_order": "rgb",
    },
    "vae": {  # from before the scaling factor was recorded
        "_class_name": "AutoencoderKL",
        "_diffusers_version": "0.6.0",
        "act_fn": "silu",
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "in_channels": 3,
        "latent_channels": 4,
        "layers_per_block": 2,
        "norm_num_groups": 32,
        "out_channels": 3,
        "sample_size": 512,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    },
    "text_encoder": {
        "architectures": ["CLIPTextModel"],
        "bos_token_id": 0,
        "eos_token_id": 2,
        "hidden_act": "quick_gelu",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "max_position_embeddings": 77,
        "model_type": "clip_text_model",
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "pad_token_id": 1,
        "torch_dtype": "float32",
        "vocab_size": 49408,
    },
}
_SIZES = re.compile(r"channels|block_types|_dim|_size|layers|heads")
_SMALL_FILES = {
    "model_index.json": {
        "_class_name": "StableDiffusionPipeline",
        "_diffusers_version": "0.6.0",
        "feature_extractor": ["transformers", "CLIPImageProcessor"],
        "safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"],
        "scheduler": ["diffusers", "PNDMScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    },
    "scheduler/scheduler_config.json": {
        "_class_name": "PNDMScheduler",
        "beta_end": 0.012,
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "clip_sample": False,
        "num_train_timesteps": 1000,
        "set_alpha_to_one": False,
        "skip_prk_steps": True,
        "steps_offset": 1,
        "trained_betas": None,
    },
    "tokenizer/tokenizer_config.json": {
        "bos_token": {"__type": "AddedToken", "content": "<|startoftext|>", "normalized": True},
        "eos_token": {"__type": "AddedToken", "content": "<|endoftext|>", "normalized": True},
        "do_lower_case": True,
        "model_max_length": 77,
        "pad_token": "<|endoftext|>",
        "tokenizer_class": "CLIPTokenizer",
    },
    "feature_extractor/preprocessor_config.json": {
        "crop_size": 224,
        "do_center_crop": True,
        "do_normalize": True,
        "do_resize": True,
        "feature_extractor_type": "CLIPFeatureExtractor",
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "resample": 3,
        "size": 224,
    },
}


def publish(root, pipe):
    """Write the base, the ControlNet and TAESD under `root`, with the weights of the tiny `pipe`."""
    base = root / BASE
    for name, content in _SMALL_FILES.items():
        write_json(base / name, content)
    model = json.loads(pipe.tokenizer.backend_tokenizer.to_str())["model"]
    write_json(base / "tokenizer/vocab.json", model["vocab"])
    (base / "tokenizer/merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, model["merges"])]))
    for unwanted in ("v1-5-pruned.safetensors", "unet/diffusion_pytorch_model.non_ema.safetensors"):
        (base / unwanted).parent.mkdir(exist_ok=True)
        (base / unwanted).write_text("gigabytes")

    for role, config in CONFIGS.items():
        network = getattr(pipe, role)
        own = network.config.to_dict() if role == "text_encoder" else network.config
        config = config | {key: own[key] for key in config if _SIZES.search(key)}
        weights = network.state_dict()
        if role == "text_encoder":
            weights = with_old_clip_names(weights)
        elif role == "vae":
            old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
            weights = {re.sub("|".join(old), lambda m, old=old: old[m[0]], k): v for k, v in weights.items()}
        _write_network(root / CONTROLNET if role == "controlnet" else base / role, config, weights)
    _write_network(base / "safety_checker", *_strict_safety_checker())
    random_taesd("cpu", torch.float32, "cpu").save_pretrained(root / TAESD)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def with_old_clip_names(weights):
    old = {f"text_model.{key.removeprefix('text_model.')}": value for key, value in weights.items()}
    return old | {"text_model.embeddings.position_ids": torch.arange(77)[None]}


def _write_network(folder, config, weights):
    write_json(folder / "config.json", config)
    stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
    halves = {key: value.half() if value.is_floating_point() else value for key, value in weights.items()}
    save_file(weights, folder / f"{stem}.safetensors", {"format": "pt"})
    save_file(halves, folder / f"{stem}.fp16.safetensors", {"format": "pt"})
    (folder / f"{stem}.bin").write_text("a pickle")


def _strict_safety_checker():
    """One whose thresholds every picture passes, so that it withholds them all."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = {"model_type": "clip", "projection_dim": 8, "vision_config": sizes | {"patch_size": 56}}
    weights = StableDiffusionSafetyChecker(CLIPConfig.from_dict(config)).state_dict()
    weights = {
        re.sub(r"^(vision_model\.)+", "vision_model." * 2, key): value for key, value in weights.items()
    }
    return config, weights | {"concept_embeds_weights": torch.full([17], -2.0)}


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.downloads = []  # "owner/name/path" of each file sent
        self.refusal = None  # the status and error code to answer everything with
        # Tests change the rest through monkeypatch, which puts it back.
        self.commit = COMMIT  # where main is
        self.busy = 0  # how many more requests get a 429
        self.retry_after = 0
        self.refuses_tokens = False
        self.lost = None  # files whose paths hold this are listed, but refused
        self.stall = None  # a Stall
        self.portal = None  # the status with which a network's sign-in page answers in the hub's place


class Stall:
    """Holds back the second half of the files whose paths hold `name`, until the block ends."""

    def __init__(self, hub, name):
        self.hub, self.name = hub, name
        self.reached, self.over = threading.Event(), threading.Event()

    def __enter__(self):
        self.hub.stall = self
        return self

    def __exit__(self, *error):
        self.hub.stall = None
        self.over.set()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        if hub.portal and path != "/sign-in":
            return self._answer(hub.portal, b"<html>Sign in</html>", {"Location": "/sign-in"})
        if path == "/sign-in":
            return self._answer(200, b"<html>Sign in</html>", {"Content-Type": "text/html"})
        if hub.busy and match:
            hub.busy -= 1
            return self._answer(429, b"", {"Retry-After": hub.retry_after})
        if hub.refuses_tokens and "Authorization" in self.headers:
            return self._answer(401, b"", {"X-Error-Message": "Invalid credentials in Authorization header"})
        if hub.refusal or not match or not (hub.root / match[2]).is_dir():
            status, code = hub.refusal or (404, "RepoNotFound")
            return self._answer(status, b"", {"X-Error-Code": code})
        is_api, name, verb, file = match.groups()
        folder = hub.root / name
        if not is_api:
            if hub.lost and hub.lost in path:
                return self._answer(403, b"", {})
            content = (folder / file).read_bytes()
            hub.downloads += [f"{name}/{file}"] * (self.command == "GET")
            return self._answer(200, content, {"X-Repo-Commit": hub.commit, "ETag": f'"{_digest(content)}"'})
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        if verb == "tree":
            listing = [
                {"type": "file", "path": p, "size": len(c), "oid": _digest(c)} for p, c in files.items()
            ]
        else:
            siblings = [{"rfilename": p, "size": len(c), "blobId": _digest(c)} for p, c in files.items()]
            listing = {"id": name, "sha": hub.commit, "siblings": siblings}
        return self._answer(200, json.dumps(listing).encode(), {"Content-Type": "application/json"})

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the download was stopped
                self.wfile.write(body[: len(body) // 2])
                if (stall := self.server.stall) and stall.name in self.path:
                    stall.reached.set()
                    stall.over.wait(60)
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *arguments):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
