"""A reference picture as the keys and values that each cross-attention reads beside the prompt's."""

import torch
from torch import Tensor

from sdfast.backends.graphs import GraphCache, Recordable
from sdfast.backends.reference import Backend
from sdfast.blocks.unet import UNet
from sdfast.models.parts.ip_adapter import IpAdapter
from sdfast.sampling.conditioners import upload
from sdfast.sampling.spec import Batch


class ImagePrompt(Recordable):
    """The encoder keeps its stock modules, as a text encoder does: a graph removes their launches."""

    def __init__(self, unet: UNet, adapter: IpAdapter) -> None:
        self.ops, self._unet, self._adapter = unet.ops, unet, adapter
        processors = [adapter.processors[attention.module] for attention in unet.cross_attentions]
        self._weights = [(each.to_k_ip[0].weight, each.to_v_ip[0].weight) for each in processors]

    def prepare(self, graphs: GraphCache, batch: Batch) -> Tensor:
        """Once for a batch: `Conditioning.reference`."""
        references = [spec.reference for spec in batch.specs if spec.reference]
        embeddings = {
            key: graphs.run(self.embed, pixels=self._adapter.pixels(picture))
            for key, picture in {id(each.picture): each.picture for each in references}.items()
        }
        return graphs.run(
            self.project,
            embeddings=[embeddings[id(each.picture)] for each in references],
            strengths=upload(torch.tensor([each.strength for each in references]), self._unet.device),
            guided=batch.guided,
        )

    def embed(self, ops: Backend, pixels: Tensor) -> Tensor:
        return self._adapter.embed(pixels)

    def project(self, ops: Backend, embeddings: list[Tensor], strengths: Tensor, guided: bool) -> Tensor:
        """The unconditional half reads an embedding of zeros."""
        rows = torch.cat([*map(torch.zeros_like, embeddings * guided), *embeddings])
        scales = strengths.repeat(1 + guided).expand(len(self._weights), -1)
        return self._unet.project_reference(self._adapter.projection(rows), self._weights, scales)
