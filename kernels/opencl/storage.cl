// Loads and stores that compute in float whatever the storage is. Core OpenCL has pointers to halves and
// functions that convert them, so nothing here needs cl_khr_fp16.
//
// Defined by the host: ACTIVATION and WEIGHT, each `float` or `half`, and LANES, the width of a vector.

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)

typedef JOIN(float, LANES) floats;

// The vector forms take addresses that are aligned to the vector.
#define load_float(address) (*(address))
#define load_half(address) vload_half(0, address)
#define loads_float(width, address) (*(const global JOIN(float, width)*)(address))
#define loads_half(width, address) JOIN(vloada_half, width)(0, address)
#define store_float(value, address) (*(address) = (value))
#define store_half(value, address) vstore_half(value, 0, address)
#define stores_float(value, address) (*(global floats*)(address) = (value))
#define stores_half(value, address) JOIN(vstorea_half, LANES)(value, 0, address)

#define load(type, address) JOIN(load_, type)(address)
#define loads(type, width, address) JOIN(loads_, type)(width, address)
#define store(type, value, address) JOIN(store_, type)(value, address)
#define stores(type, value, address) JOIN(stores_, type)(value, address)

typedef union {
    floats vector;
    float lane[LANES];
} Lanes;

// A vector from `column` of a row that is `width` long, with zeros past its end. Rows follow each other
// closely, so they are aligned only if they are whole vectors long.
static inline floats load_columns(const global ACTIVATION* row, int column, int width) {
    if (width % LANES == 0) return column < width ? loads(ACTIVATION, LANES, row + column) : (floats)0;
    Lanes values;
#pragma unroll
    for (int i = 0; i < LANES; ++i) values.lane[i] = column + i < width ? load(ACTIVATION, row + column + i) : 0;
    return values.vector;
}

static inline void store_columns(floats vector, global ACTIVATION* row, int column, int width) {
    if (width % LANES == 0) {
        if (column < width) stores(ACTIVATION, vector, row + column);
        return;
    }
    const Lanes values = {vector};
#pragma unroll
    for (int i = 0; i < LANES; ++i)
        if (column + i < width) store(ACTIVATION, values.lane[i], row + column + i);
}
