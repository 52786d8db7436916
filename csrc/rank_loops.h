// The passes over a query's row that ranking on a CPU spends its time in: as plain loops, and in AVX-512.
//
// A row holds keys, which are integers in the scores' order, and is padded to whole blocks with the lowest key.
#pragma once

#include <cstdint>

#include "vectors.h"

namespace mid_fast {

constexpr int kBlock = 64;

struct PlainLoops {
  static constexpr int kMostLabelsInBits = 0;

  // counts[m] = the number of items ahead of items[m]: those with a higher key, or with an equal one before it.
  // Meanwhile the memory at `next`, the next query's scores, is fetched.
  template <class Key>
  static void count_ahead(const Key* keys, int padded, const int* items, int count, int* counts, const char* next) {
    for (int m = 0; m < count; ++m) {
      const int item = items[m], own_block = item / kBlock * kBlock;
      const Key key = keys[item];
      int ahead = 0;
      for (int block = 0; block < padded; block += kBlock) {
        const Key bar = key - (block < own_block);  // no branch, since a mispredicted one costs as much as a block
        for (int i = 0; i < kBlock; ++i) ahead += keys[block + i] > bar;
        if (m < int(sizeof(Key))) __builtin_prefetch(next += 64, 0, 2);
      }
      for (int i = 0; i < kBlock; ++i) ahead += (keys[own_block + i] == key) & (own_block + i < item);
      counts[m] = ahead;
    }
  }

  // Writes the labels of the items whose key is above `key`, and returns how many. `out` has a block to spare.
  template <class Key>
  static int labels_above(const Key* keys, int padded, Key key, const int* labels, int* out) {
    constexpr int kRun = 16;
    int found = 0;
    for (int start = 0; start < padded; start += kRun) {
      uint32_t above = 0;
      for (int i = 0; i < kRun; ++i) above |= keys[start + i] > key ? kBits[i] : 0;
      for (; above; above &= above - 1) out[found++] = labels[start + __builtin_ctz(above)];
    }
    return found;
  }

 private:
  static constexpr uint32_t kBits[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
};

#ifdef MID_HAS_AVX512
struct Avx512Loops {
  static constexpr int kMostLabelsInBits = 128;

  MID_AVX512 static void count_ahead(const int32_t* keys, int padded, const int* items, int count, int* counts,
                                     const char* next) {
    int m = 0;
    for (; m + 4 <= count; m += 4) {
      count_together<4>(keys, padded, items + m, counts + m, next);
      if (m < 12) next += padded;  // each pass fetches a quarter of the row
    }
    if (count - m == 3) count_together<3>(keys, padded, items + m, counts + m, next);
    if (count - m == 2) count_together<2>(keys, padded, items + m, counts + m, next);
    if (count - m == 1) count_together<1>(keys, padded, items + m, counts + m, next);
  }

  MID_AVX512 static int labels_above(const int32_t* keys, int padded, int32_t key, const int* labels, int* out) {
    const __m512i bar = _mm512_set1_epi32(key);
    int found = 0;
#pragma GCC unroll 4
    for (int start = 0; start < padded; start += 16) {
      const __mmask16 above = _mm512_cmpgt_epi32_mask(_mm512_loadu_si512(keys + start), bar);
      const __m512i own = _mm512_loadu_si512(labels + start);
      _mm512_storeu_si512(out + found, _mm512_mask_compress_epi32(own, above, own));
      found += __builtin_popcount(above);
    }
    return found;
  }

  // The number of different labels among the items ahead of `item`. A label is a bit of one of four words.
  MID_AVX512 static int labels_ahead(const int32_t* keys, int padded, int item, const int* labels) {
    const __m512i one = _mm512_set1_epi32(1), key = _mm512_set1_epi32(keys[item]), own = _mm512_set1_epi32(item);
    __m512i items = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), words[4] = {};
    for (int start = 0; start < padded; start += 16) {
      const __m512i bar = _mm512_mask_sub_epi32(key, _mm512_cmplt_epi32_mask(items, own), key, one);
      const __mmask16 ahead = _mm512_cmpgt_epi32_mask(_mm512_loadu_si512(keys + start), bar);
      const __m512i bits = _mm512_maskz_mov_epi32(ahead, one), label = _mm512_loadu_si512(labels + start);
#pragma GCC unroll 4
      for (int w = 0; w < 4; ++w)  // a shift by a count outside 0 to 31 gives 0
        words[w] |= _mm512_sllv_epi32(bits, _mm512_sub_epi32(label, _mm512_set1_epi32(32 * w)));
      items = _mm512_add_epi32(items, _mm512_set1_epi32(16));
    }
    int count = 0;
#pragma GCC unroll 4
    for (int w = 0; w < 4; ++w) count += __builtin_popcount(_mm512_reduce_or_epi32(words[w]));
    return count;
  }

 private:
  // Several matches share each load of the row.
  template <int kMatches>
  MID_AVX512 static void count_together(const int32_t* keys, int padded, const int* items, int* counts,
                                        const char* next) {
    const __m512i one = _mm512_set1_epi32(1);
    __m512i ahead[kMatches][2];
    int32_t bars[kMatches][2];  // from the match's block on, and before it, where ties are ahead too
    int own_block[kMatches];
    for (int m = 0; m < kMatches; ++m) {
      ahead[m][0] = ahead[m][1] = _mm512_setzero_si512();
      bars[m][0] = keys[items[m]], bars[m][1] = bars[m][0] - 1, own_block[m] = items[m] & -kBlock;
    }
    for (int block = 0; block < padded; block += kBlock) {
      __builtin_prefetch(next + block, 0, 2);
      __m512i row[4];
      for (int v = 0; v < 4; ++v) row[v] = _mm512_loadu_si512(keys + block + 16 * v);
#pragma GCC unroll 4
      for (int m = 0; m < kMatches; ++m) {
        const __m512i bar = _mm512_set1_epi32(bars[m][block < own_block[m]]);
#pragma GCC unroll 4
        for (int v = 0; v < 4; ++v) {
          __m512i& sum = ahead[m][v % 2];
          sum = _mm512_mask_add_epi32(sum, _mm512_cmpgt_epi32_mask(row[v], bar), sum, one);
        }
      }
    }
#pragma GCC unroll 4
    for (int m = 0; m < kMatches; ++m) {
      const __m512i key = _mm512_set1_epi32(bars[m][0]);
      uint64_t equal = 0;
      for (int v = 0; v < 4; ++v)
        equal |= uint64_t(_mm512_cmpeq_epi32_mask(_mm512_loadu_si512(keys + own_block[m] + 16 * v), key)) << 16 * v;
      const int ties = __builtin_popcountll(equal & ((uint64_t(1) << (items[m] - own_block[m])) - 1));
      counts[m] = _mm512_reduce_add_epi32(_mm512_add_epi32(ahead[m][0], ahead[m][1])) + ties;
    }
  }
};
#endif

}  // namespace mid_fast
