// Softmax attention in one pass over the keys, with a running maximum and no stored scores.
//
// A work-group takes QUERIES queries of one head, and walks the keys and values KEYS at a time through local
// memory. A query is shared by SLICES work-items, each with SLICE_VECTORS of the head's HEAD columns in
// registers; without subgroups, they add up their parts of a score in local memory.

#define ITEMS (QUERIES * SLICES)
#define HEAD_VECTORS (SLICES * SLICE_VECTORS)

// All tensors are [batch, tokens, heads * HEAD]. The range is (queries, heads, batch).
__attribute__((reqd_work_group_size(ITEMS, 1, 1)))
kernel void attention(const global ACTIVATION* restrict query, const global ACTIVATION* restrict key,
                      const global ACTIVATION* restrict value, global ACTIVATION* restrict output,
                      int queries, int keys, int query_batch, float scale) {
    local float4 key_tile[KEYS][HEAD_VECTORS], value_tile[KEYS][HEAD_VECTORS];
    local float parts[KEYS][SLICES][QUERIES];

    const int item = get_local_id(0), slot = item % QUERIES, slice = item / QUERIES;
    const int token = get_group_id(0) * QUERIES + slot, image = get_group_id(2);
    const int width = get_num_groups(1) * HEAD, head = get_group_id(1) * HEAD;
    const int first_vector = slice * SLICE_VECTORS;

    query += (image % query_batch * queries + min(token, queries - 1)) * width + head;
    float4 own[SLICE_VECTORS], sums[SLICE_VECTORS];
#pragma unroll
    for (int v = 0; v < SLICE_VECTORS; ++v) {
        own[v] = load_columns(query, 4 * (first_vector + v), HEAD) * scale;
        sums[v] = 0;
    }
    float highest = -INFINITY, total = 0;

    for (int first_key = 0; first_key < keys; first_key += KEYS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = item; i < KEYS * HEAD_VECTORS; i += ITEMS) {
            const int k = i / HEAD_VECTORS, v = i % HEAD_VECTORS;
            const int row = (image * keys + min(first_key + k, keys - 1)) * width + head;
            key_tile[k][v] = load_columns(key + row, 4 * v, HEAD);
            value_tile[k][v] = load_columns(value + row, 4 * v, HEAD);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int k = 0; k < KEYS; ++k) {
            float4 products = 0;
#pragma unroll
            for (int v = 0; v < SLICE_VECTORS; ++v) products += own[v] * key_tile[k][first_vector + v];
            parts[k][slice][slot] = (products.s0 + products.s1) + (products.s2 + products.s3);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int k = 0; k < min(KEYS, keys - first_key); ++k) {
            float score = 0;
#pragma unroll
            for (int s = 0; s < SLICES; ++s) score += parts[k][s][slot];
            if (score > highest) {
                const float decay = exp(highest - score);
                highest = score;
                total *= decay;
#pragma unroll
                for (int v = 0; v < SLICE_VECTORS; ++v) sums[v] *= decay;
            }
            const float weight = exp(score - highest);
            total += weight;
#pragma unroll
            for (int v = 0; v < SLICE_VECTORS; ++v) sums[v] += weight * value_tile[k][first_vector + v];
        }
    }

    if (token >= queries) return;
    output += (image * queries + token) * width + head;
#pragma unroll
    for (int v = 0; v < SLICE_VECTORS; ++v) store_columns(sums[v] / total, output, 4 * (first_vector + v), HEAD);
}
