"""The three stages of a generation, on stock code or fused."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdfast.backends.graphs import named_stream
from sdfast.blocks.forwards import Accelerator
from sdfast.blocks.packing import Unsupported
from sdfast.blocks.swap import fused_forward
from sdfast.blocks.watch import Watch
from sdfast.sampling.decode import fused_decode, stock_decode
from sdfast.sampling.loop import Denoiser
from sdfast.sampling.schedule import Sampling, make_schedule, make_scheduler
from sdfast.sampling.spec import ImageSpec, Progress
from sdfast.sampling.stock import denoise_stock


class StockStages:
    mixes_requests = False  # whether one batch may hold specs with different settings

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.decode = stock_decode(pipe.vae)

    def catch_up(self) -> bool:
        """Whether what ran since `begin` used an outdated pipeline, and has to run again."""
        return False

    def encode_text(self, ids: Tensor) -> Tensor:
        rows = ids.to(self.pipe._execution_device).split(1)
        return torch.cat([self.pipe.text_encoder(row)[0] for row in rows])

    def denoise(
        self,
        specs: Sequence[ImageSpec],
        text: Tensor,
        sampling: Sampling,
        progress: Progress | None,
    ) -> Tensor:
        scheduler = make_scheduler(self.pipe.scheduler.config, sampling)
        return denoise_stock(self.pipe, specs, text, scheduler, sampling.steps, sampling.eta, progress)


class FusedStages(StockStages):
    """Each stage falls back to the stock one by itself, and says so."""

    def __init__(self, pipe: Any, accelerator: Accelerator) -> None:
        super().__init__(pipe)
        self.accelerator = accelerator
        self._denoiser: Denoiser | None = None
        self._text_encoder: Any = None
        self._text_watch: Watch | None = None
        self._outline: list[Any] = []
        self._unchecked = False

    def begin(self) -> None:
        """Looking through every layer takes milliseconds, so on a GPU it waits until work is queued."""
        denoiser = self._denoiser
        self._unchecked = bool(denoiser and denoiser.in_graphs) and self._outline == self._read_outline()
        if self._unchecked:
            self._watch_stream.wait_stream(torch.cuda.current_stream(self._watch_stream.device))
        else:
            self.refresh()

    def catch_up(self) -> bool:
        unchecked, self._unchecked = self._unchecked, False
        if not unchecked:
            return False
        with torch.cuda.stream(self._watch_stream):
            outdated = any(watch.changed() for watch in self._watches())
        if outdated:
            self.refresh()
        return outdated

    def expect_changes(self) -> None:
        self._outline = []

    def refresh(self) -> None:
        """Catches up with changes to the pipeline, such as a new LoRA."""
        self._refresh_text_encoder()
        self._refresh_denoiser()
        vae = self.pipe.vae
        try:
            if vae.use_tiling:
                raise Unsupported("tiling")
            self.decode = fused_decode(vae, _network(vae.decoder), self.accelerator.graphs)
        except Unsupported:
            self.decode = stock_decode(vae)  # which reports whatever it cannot accelerate
        self._outline = self._read_outline()

    def encode_text(self, ids: Tensor) -> Tensor:
        if self._text_watch is None:
            return super().encode_text(ids)
        return self.accelerator.graphs.bind(self._encode_text, ids=ids.to(self._text_encoder.device))()

    def denoise(
        self,
        specs: Sequence[ImageSpec],
        text: Tensor,
        sampling: Sampling,
        progress: Progress | None,
    ) -> Tensor:
        if self._denoiser is None:
            return super().denoise(specs, text, sampling, progress)
        schedule = make_schedule(self.pipe.scheduler.config, sampling)
        return self._denoiser(specs, text, schedule, progress)

    @property
    def _watch_stream(self) -> torch.cuda.Stream:
        assert self._denoiser is not None
        return named_stream(self._denoiser.device, "watch")

    def _watches(self) -> list[Watch]:
        forwards = map(fused_forward, (self.pipe.unet, self.pipe.controlnet, self.pipe.vae.decoder))
        return list(filter(None, [self._text_watch, *(forward.watch for forward in forwards if forward)]))

    def _read_outline(self) -> list[Any]:
        """The changes after which the old graphs should not run even once."""
        pipe = self.pipe
        parts = (pipe.unet, pipe.controlnet, pipe.vae, pipe.text_encoder)
        places = [(part, hasattr(part, "_hf_hook"), next(part.parameters()).data_ptr()) for part in parts]
        return [places, self._watches(), pipe.vae.use_tiling]

    def _encode_text(self, ids: Tensor) -> Tensor:
        return self._text_encoder(ids)[0]

    def _refresh_text_encoder(self) -> None:
        encoder = self.pipe.text_encoder
        if hasattr(encoder, "_hf_hook"):  # offloaded: its weights have no fixed address
            self._text_watch = None
        elif encoder is not self._text_encoder or self._text_watch is None or self._text_watch.changed():
            self.accelerator.graphs.clear()
            self._text_encoder, self._text_watch = encoder, Watch(encoder)

    def _refresh_denoiser(self) -> None:
        denoiser, self._denoiser = self._denoiser, None
        try:
            unet, controlnet = _network(self.pipe.unet), _network(self.pipe.controlnet)
            if denoiser is None or (denoiser.unet, denoiser.controlnet) != (unet, controlnet):
                denoiser = Denoiser(unet, controlnet, self.accelerator.graphs)
            self._denoiser = denoiser
        except Unsupported as reason:
            self.accelerator.report(f"the denoising loop runs on stock code: {reason}")
        self.mixes_requests = self._denoiser is not None


def _network(model: Any) -> Any:
    if (forward := fused_forward(model)) is None:
        raise Unsupported(f"{type(model).__name__} is not accelerated")
    return forward.network()
