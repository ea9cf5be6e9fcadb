// Writes out the matrix of patches, which conv2d.cl does without: the baseline of `sdfast bench conv`.
// Rows are padded with zeros to whole vectors of four, so that the product can always load vectors.

kernel void im2col(const global ACTIVATION* restrict image, global ACTIVATION* restrict matrix, Geometry g) {
    const uint index = get_global_id(0), vectors = (g.depth + 3) / 4, pixel = index / vectors;
    if (pixel >= g.pixels) return;
    const float4 values = gather(image, g, find_patch(g, pixel), 4 * (index - pixel * vectors));
    stores(ACTIVATION, values, matrix + 4 * index);
}
