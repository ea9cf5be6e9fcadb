// A convolution's input seen as a matrix, with a row for each output pixel and a column for each tap and
// channel. The matrix is never stored: these functions find its elements in the channels-last image.
//
// Defined by the host: ALIGNED, if the channels are a multiple of four.

typedef struct {
    int height, width, channels;  // of the image as stored
    int upsample;                 // 1 if each pixel stands for two by two
    int taps_x, depth;            // the filter's width, and its taps times channels
    int stride_y, stride_x, padding_y, padding_x;
    int output_height, output_width, pixels;  // `pixels` counts the whole batch's
} Geometry;

typedef struct {
    int first_line;  // of its image, among the lines of the batch
    int y, x;        // of its top left corner, which may lie in the padding
} Patch;

typedef struct {
    int y, x, channel;
} Tap;

// Rows past the last repeat it: they are computed and never stored.
static inline Patch find_patch(Geometry g, int pixel) {
    const uint row = min(pixel, g.pixels - 1), line = row / g.output_width, image = line / g.output_height;
    const int y = line - image * g.output_height, x = row - line * g.output_width;
    const Patch patch = {image * g.height, y * g.stride_y - g.padding_y, x * g.stride_x - g.padding_x};
    return patch;
}

// Columns past the last lie outside every image, so they read as zero.
static inline Tap find_tap(Geometry g, int column) {
    const uint index = (uint)column / g.channels, y = index / g.taps_x;
    const Tap tap = {column < g.depth ? y : INT_MAX / 2, index - y * g.taps_x, column - index * g.channels};
    return tap;
}

// The element's index in the image, or -1 in the padding.
static inline int locate(Geometry g, Patch patch, Tap tap) {
    const int y = (patch.y + tap.y) >> g.upsample, x = (patch.x + tap.x) >> g.upsample;
    const bool inside = (uint)y < (uint)g.height && (uint)x < (uint)g.width;
    return inside ? ((patch.first_line + y) * g.width + x) * g.channels + tap.channel : -1;
}

// Four columns of a row, from a multiple of four.
static inline float4 gather(const global ACTIVATION* image, Geometry g, Patch patch, int column) {
#if ALIGNED
    const int index = locate(g, patch, find_tap(g, column));
    return index < 0 ? (float4)0 : loads(ACTIVATION, 4, image + index);
#else
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int index = locate(g, patch, find_tap(g, column + i));
        values[i] = index < 0 ? 0 : load(ACTIVATION, image + index);
    }
    return (float4)(values[0], values[1], values[2], values[3]);
#endif
}
