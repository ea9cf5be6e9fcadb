"""A denoising step as one graph. What does not change between steps is computed once."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sdfast.backends.graphs import GraphCache, Recordable
from sdfast.backends.layout import channels_last
from sdfast.backends.offloading import Offloading
from sdfast.backends.operands import Activation
from sdfast.backends.protocol import Backend
from sdfast.networks.controlnet import ControlNet
from sdfast.networks.layers import Conditioning
from sdfast.networks.unet import UNet
from sdfast.sampling.conditioners import (
    Conditioner,
    ControlNetConditioner,
    ImagePromptConditioner,
    Tensors,
    TimeAndText,
)
from sdfast.sampling.encoders import ImageEncoder
from sdfast.sampling.spec import Batch, Timesteps

Predict = Callable[[int, Tensor], Tensor]  # from a step and its latents to the model's output, channels last


class Denoiser(Recordable):
    def __init__(
        self,
        graphs: GraphCache,
        unet: UNet,
        controlnets: Mapping[int, ControlNet],
        images: ImageEncoder | None = None,
    ) -> None:
        self.unet, self._graphs = unet, graphs
        self._last_run: object = None
        self._networks = (unet, *controlnets.values())
        self.ops = next((each.ops for each in self._networks if isinstance(each.ops, Offloading)), unet.ops)
        self.architecture = tuple(network.architecture for network in self._networks)
        self._conditioners: dict[str, Conditioner] = {"text": TimeAndText(unet)}
        for place, network in controlnets.items():
            self._conditioners[f"control {place}"] = ControlNetConditioner(network, place)
        if images:
            self._conditioners["image"] = ImagePromptConditioner(unet, images)

    @property
    def capturable(self) -> bool:
        return all(network.capturable for network in self._networks)

    def start(self, batch: Batch, timesteps: Timesteps, holes: Tensor | None = None) -> Predict:
        """`holes` are as `encode_holes` gives them."""
        prepared = {
            name: each.prepare(self._graphs, batch, timesteps) for name, each in self._conditioners.items()
        }
        inputs = {name: each for name, each in prepared.items() if each}
        graph, run = None, object()
        holes = None if holes is None else channels_last(holes)

        def predict(step: int, latents: Tensor) -> Tensor:
            nonlocal graph
            if switched := batch.switches.get(step):
                for name, each in inputs.items():
                    inputs[name] = each.updated(
                        self._conditioners[name].read_text(self._graphs, switched, timesteps)
                    )
            rows = {
                name: {key: table[step] for key, table in each.by_step.items()}
                for name, each in inputs.items()
            }
            # A job that ran between two steps may have put its own fixed inputs into the same graph.
            if graph and self._last_run is run and not switched:
                return graph(latents=latents, rows=rows)
            self._last_run = run
            fixed = {name: each.fixed for name, each in inputs.items()}
            graph = self._graphs.bind(self.predict, latents=latents, fixed=fixed, rows=rows, holes=holes)
            return graph()

        return predict

    def predict(
        self,
        ops: Backend,
        latents: Tensor,
        fixed: dict[str, Tensors],
        rows: dict[str, Tensors],
        holes: Tensor | None,
    ) -> Tensor:
        """One step, from the inputs of each conditioner that is in use."""
        unet, side_by_side = self.unet, self._graphs.streams.side_by_side
        in_use = [(self._conditioners[name], fixed[name] | rows[name]) for name in fixed]
        conditioning = Conditioning(
            **{key: x for each, inputs in in_use for key, x in each.condition(inputs).items()}
        )
        shared = ops.paired() if any(isinstance(each, ControlNetConditioner) for each, _ in in_use) else ops
        own = latents if holes is None else torch.cat([latents, holes], dim=-1)  # a ControlNet reads no holes
        features, steers = side_by_side(
            lambda: unet.encode(shared, conditioning, own),
            lambda: [steer for each, inputs in in_use if (steer := each.steer(shared, latents, inputs))],
        )

        def steered(part: slice) -> list[Activation]:
            targets = features[part]
            for steer in steers:
                targets = steer(ops, targets, part)
            return targets

        # The smallest images leave multiprocessors idle, and the other skip connections can wait for those.
        x, skips = side_by_side(
            lambda: unet.decode_bottom(ops, conditioning, steered(slice(unet.bottom, None))),
            lambda: steered(slice(unet.bottom)),
        )
        return unet.decode_rest(ops, conditioning, x, skips)


class Denoisers:
    """One for each set of networks, so that its graphs last as long as they do."""

    def __init__(self, graphs: GraphCache) -> None:
        self._graphs, self._known = graphs, dict[tuple[object, ...], Denoiser]()

    def of(
        self, unet: UNet, controlnets: Mapping[int, ControlNet], images: ImageEncoder | None = None
    ) -> Denoiser:
        """The ControlNets are by their places in the pipeline."""
        if (parts := (unet, images, *controlnets, *controlnets.values())) not in self._known:
            self._known[parts] = Denoiser(self._graphs, unet, controlnets, images)
        return self._known[parts]

    def forget(self, part: object) -> None:
        self._known = {
            parts: each for parts, each in self._known.items() if part is None or part not in parts
        }
