"""An image with a model's fine detail, for enlarging: even a low `denoise` may recolour a whole area."""

import cv2
import numpy as np
from PIL import Image

_RADIUS = 3.0  # of the blur that parts detail from the rest, in pixels: about what doubling a side smears


def with_detail(pixels: np.ndarray, work: Image.Image) -> Image.Image:
    """The colours and the broad light of `pixels`, with the fine light and shade of `work`."""
    image = pixels.astype(np.float32)
    lighter = cv2.cvtColor(np.asarray(work, np.float32) - image, cv2.COLOR_RGB2GRAY)
    fine = lighter - cv2.GaussianBlur(lighter, (0, 0), _RADIUS)
    return Image.fromarray((image + fine[..., None]).round().clip(0, 255).astype(np.uint8))
