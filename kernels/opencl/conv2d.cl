// Direct convolution, as the product of the patches (patches.cl) and the filter. A linear layer is the case
// of one tap.
//
// A work-group computes TILE_PIXELS by TILE_OUTPUTS, and walks the depth in steps of TILE_DEPTH through local
// memory. A work-item keeps ITEM_PIXELS by two vectors of sums, one vector in each half of the tile. With
// GEGLU the second half holds the gates of the first, so no value has to change hands.

#define HALF_VECTORS (TILE_OUTPUTS / 2 / LANES)
#define ITEMS (TILE_PIXELS / ITEM_PIXELS * HALF_VECTORS)

// Each step, a work-item fetches the same four columns of several patches, and some vectors of the filter.
#define QUADS (TILE_DEPTH / 4)
#define PATCH_FETCHES (TILE_PIXELS * QUADS / ITEMS)
#define FILTER_VECTORS (TILE_DEPTH * 2 * HALF_VECTORS)
#define FILTER_FETCHES ((FILTER_VECTORS + ITEMS - 1) / ITEMS)

typedef struct {
    int outputs;
    int filter_width;  // the filter is [depth, filter_width] and the bias one such row, padded to whole tiles
    int shift_stride;  // 0 if the images share one shift
    int residual_pixels;
    int silu, relu;
} Epilogue;

static inline floats finish(floats y, int pixel, int column, Geometry g, Epilogue e, const global ACTIVATION* bypass,
                            const global ACTIVATION* shift, const global float* scale,
                            const global ACTIVATION* residual) {
    const uint image_pixels = g.output_height * g.output_width;
    if (bypass) y += load_columns(bypass + pixel * e.outputs, column, e.outputs);
    if (shift) y += load_columns(shift + pixel / image_pixels * e.shift_stride, column, e.outputs);
    if (e.silu) y /= 1 + exp(-y);
    if (scale) y *= scale[pixel / image_pixels];
    if (residual) y += load_columns(residual + (uint)pixel % e.residual_pixels * e.outputs, column, e.outputs);
    return e.relu ? select(y, (floats)0, y < 0) : y;  // fmax would hide a NaN
}

__attribute__((reqd_work_group_size(ITEMS, 1, 1)))
kernel void conv2d(const global ACTIVATION* restrict image, const global WEIGHT* restrict filter,
                   const global float* restrict bias, const global ACTIVATION* restrict bypass,
                   const global ACTIVATION* restrict shift, const global float* restrict scale,
                   const global ACTIVATION* restrict residual, global ACTIVATION* restrict output,
                   Geometry g, Epilogue e) {
    // The padding spreads a column's stores over the banks.
    local float patch_tile[TILE_DEPTH][TILE_PIXELS + 4] __attribute__((aligned(16)));
    local floats filter_tile[FILTER_VECTORS];

    const int item = get_local_id(0), first_pixel = get_group_id(0) * TILE_PIXELS;
    const int first_column = get_group_id(1) * (GEGLU ? TILE_OUTPUTS / 2 : TILE_OUTPUTS);
    const int second_half = GEGLU ? e.filter_width / 2 : TILE_OUTPUTS / 2;
    const int own_pixel = item / HALF_VECTORS * ITEM_PIXELS, own_vector = item % HALF_VECTORS;
    const int own_column = first_column + own_vector * LANES;
    const int fetched_column = item % QUADS * 4;

    Patch patches[PATCH_FETCHES];
#pragma unroll
    for (int i = 0; i < PATCH_FETCHES; ++i) patches[i] = find_patch(g, first_pixel + (item + i * ITEMS) / QUADS);

    floats sums[ITEM_PIXELS][2];
#pragma unroll
    for (int i = 0; i < 2 * ITEM_PIXELS; ++i)
        sums[i / 2][i % 2] = loads(float, LANES, bias + own_column + i % 2 * second_half);

    // Each turn fetches a step into registers, and multiplies the one before while those loads are under way.
    for (int done = 0;; done += TILE_DEPTH) {
        float4 next_patches[PATCH_FETCHES];
        floats next_filter[FILTER_FETCHES];
        if (done < g.depth) {
#pragma unroll
            for (int i = 0; i < PATCH_FETCHES; ++i) next_patches[i] = gather(image, g, patches[i], done + fetched_column);
#pragma unroll
            for (int i = 0; i < FILTER_FETCHES; ++i) {
                const int half_row = (item + i * ITEMS) % FILTER_VECTORS / HALF_VECTORS;
                const int start = (done + half_row / 2) * e.filter_width + half_row % 2 * second_half;
                next_filter[i] = loads(WEIGHT, LANES, filter + start + own_column);
            }
        }
        if (done > 0) {
#pragma unroll UNROLL
            for (int k = 0; k < TILE_DEPTH; ++k) {
                const floats first = filter_tile[2 * k * HALF_VECTORS + own_vector];
                const floats second = filter_tile[(2 * k + 1) * HALF_VECTORS + own_vector];
#pragma unroll
                for (int i = 0; i < ITEM_PIXELS; ++i) {
                    const float x = patch_tile[k][own_pixel + i];
                    sums[i][0] += x * first;
                    sums[i][1] += x * second;
                }
            }
        }
        if (done >= g.depth) break;

        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
        for (int i = 0; i < PATCH_FETCHES; ++i) {
            const int pixel = (item + i * ITEMS) / QUADS;
            patch_tile[fetched_column][pixel] = next_patches[i].s0;
            patch_tile[fetched_column + 1][pixel] = next_patches[i].s1;
            patch_tile[fetched_column + 2][pixel] = next_patches[i].s2;
            patch_tile[fetched_column + 3][pixel] = next_patches[i].s3;
        }
#pragma unroll
        for (int i = 0; i < FILTER_FETCHES; ++i)
            if (item + i * ITEMS < FILTER_VECTORS) filter_tile[item + i * ITEMS] = next_filter[i];
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // The sums move up after each pixel. Unrolling would also keep them in registers, but compiles far slower.
    const int end = min(first_pixel + own_pixel + ITEM_PIXELS, g.pixels);
#pragma unroll 1
    for (int pixel = first_pixel + own_pixel; pixel < end; ++pixel) {
        if (GEGLU) sums[0][0] *= 0.5f * sums[0][1] * (1 + erf(sums[0][1] * M_SQRT1_2_F));
#pragma unroll
        for (int side = 0; side < 2 - GEGLU; ++side) {
            const int column = own_column + side * second_half;
            const floats y = finish(sums[0][side], pixel, column, g, e, bypass, shift, scale, residual);
            store_columns(y, output + pixel * e.outputs, column, e.outputs);
        }
#pragma unroll
        for (int i = 2; i < 2 * ITEM_PIXELS; ++i) sums[i / 2 - 1][i % 2] = sums[i / 2][i % 2];
    }
}
