#include "search.h"

#include <algorithm>
#include <functional>
#include <memory>

#include "backends.h"
#include "vectors.h"

namespace mid_fast {
namespace {

constexpr int kTile = 4;         // rows and queries whose products are summed together
constexpr int kRowsATask = 256;  // their products with a few hundred queries stay in the cache

// The queries as signed numbers, padded with zeros to whole tiles and whole vectors.
template <class Number>
struct Operands {
  int64_t count, stride;
  std::vector<Number> memory;
  Number* numbers;

  explicit Operands(const Codes& queries)
      : count(queries.rows), stride((queries.width + 63) / 64 * 64), memory((count + kTile) * stride + 64) {
    numbers = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(Number);
    for (int64_t query = 0; query < count; ++query)
      for (int i = 0; i < queries.width; ++i) numbers[query * stride + i] = queries.bytes(query)[i] - 128;
  }
};

// Both `multiply`s set products[query][row] = Σ query's numbers × row's bytes, for the rows from `begin` to `end`.
// A query's products are `pitch` apart, which leaves room for the last tile to overhang.
MID_VECTORISED void multiply(const Codes& gallery, const Operands<int16_t>& queries, int64_t begin, int64_t end,
                             int32_t* products, int64_t pitch) {
  const int width = gallery.width;
  std::vector<int16_t> widened(kTile * width);
  int16_t* __restrict rows = widened.data();
  for (int64_t row = begin; row < end; row += kTile) {
    for (int r = 0; r < kTile; ++r) std::copy_n(gallery.bytes(std::min(row + r, end - 1)), width, rows + r * width);
    for (int64_t query = 0; query < queries.count; query += 2) {
      const int16_t *first = queries.numbers + query * queries.stride, *second = first + queries.stride;
      int32_t sums[2][kTile] = {};
      for (int i = 0; i < width; ++i)
        for (int r = 0; r < kTile; ++r) {
          sums[0][r] += first[i] * rows[r * width + i];
          sums[1][r] += second[i] * rows[r * width + i];
        }
      for (int q = 0; q < 2 && query + q < queries.count; ++q)
        std::copy_n(sums[q], kTile, products + (query + q) * pitch + row);
    }
  }
}

#ifdef MID_HAS_AVX512
// The sums of four vectors' lanes, as one vector of four.
MID_AVX512 __m128i sum_lanes(const __m512i* v) {
  const __m512i a = _mm512_add_epi32(_mm512_unpacklo_epi32(v[0], v[1]), _mm512_unpackhi_epi32(v[0], v[1]));
  const __m512i b = _mm512_add_epi32(_mm512_unpacklo_epi32(v[2], v[3]), _mm512_unpackhi_epi32(v[2], v[3]));
  const __m512i c = _mm512_add_epi32(_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b));
  const __m256i d = _mm256_add_epi32(_mm512_castsi512_si256(c), _mm512_extracti64x4_epi64(c, 1));
  return _mm_add_epi32(_mm256_castsi256_si128(d), _mm256_extracti128_si256(d, 1));
}

// `ahead` holds later rows. Fetching them in order keeps the memory busy, which four streams at once do not.
template <int kQueries>
MID_AVX512 void multiply_tile(const uint8_t* const* rows, int width, const int8_t* queries, int64_t stride,
                              const uint8_t* const* ahead, int32_t* products, int64_t pitch) {
  __m512i sums[kQueries][kTile] = {};
  for (int i = 0, next = 0, at = 0; i < width; i += 64) {
    const __mmask64 inside = width - i >= 64 ? ~uint64_t(0) : (uint64_t(1) << (width - i)) - 1;
    __m512i bytes[kTile];
#pragma GCC unroll 4
    for (int r = 0; r < kTile; ++r) {
      bytes[r] = _mm512_maskz_loadu_epi8(inside, rows[r] + i);
      if (!ahead) continue;
      __builtin_prefetch(ahead[next] + at, 0, 2);
      if ((at += 64) >= width) at = 0, ++next;
    }
#pragma GCC unroll 4
    for (int q = 0; q < kQueries; ++q) {
      const __m512i numbers = _mm512_load_si512(queries + q * stride + i);
#pragma GCC unroll 4
      for (int r = 0; r < kTile; ++r)  // GCC 12 would copy each sum to another register and back
        asm("vpdpbusd %2, %1, %0" : "+v"(sums[q][r]) : "v"(bytes[r]), "v"(numbers));
    }
  }
#pragma GCC unroll 4
  for (int q = 0; q < kQueries; ++q)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(products + q * pitch), sum_lanes(sums[q]));
}

MID_AVX512 void multiply(const Codes& gallery, const Operands<int8_t>& queries, int64_t begin, int64_t end,
                         int32_t* products, int64_t pitch) {
  for (int64_t row = begin; row < end; row += kTile) {
    const uint8_t *rows[kTile], *later[kTile], **ahead = later;
    for (int r = 0; r < kTile; ++r) {
      rows[r] = gallery.bytes(std::min(row + r, end - 1));
      later[r] = gallery.bytes(std::min(row + r + 2 * kTile, gallery.rows - 1));
    }
    for (int64_t query = 0; query < queries.count; ahead = nullptr) {
      const bool whole = query + kTile <= queries.count;
      (whole ? multiply_tile<kTile> : multiply_tile<1>)(rows, gallery.width, queries.numbers + query * queries.stride,
                                                        queries.stride, ahead, products + query * pitch + row, pitch);
      query += whole ? kTile : 1;
    }
  }
}
#endif

// Each row's scale and error, side by side so that a query's pass over them can use vectors.
struct Headers {
  std::vector<float> scales, errors;
};

template <class Number>
void multiply_all(const Codes& gallery, const Codes& queries, int32_t* products, int64_t pitch, Headers& headers,
                  int threads) {
  const Operands<Number> operands(queries);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t begin = 0; begin < gallery.rows; begin += kRowsATask) {
    const int64_t end = std::min(begin + kRowsATask, gallery.rows);
    multiply(gallery, operands, begin, end, products, pitch);
    for (int64_t row = begin; row < end; ++row)
      headers.scales[row] = gallery.scale(row), headers.errors[row] = gallery.error(row);
  }
}

// Turns one query's products into bounds, raises its floors, and lists the rows that reach the lowest floor.
MID_VECTORISED void select(const int32_t* products, const Headers& headers, const Codes& queries, int query,
                           const ScanState& state, std::vector<Candidate>& listed) {
  constexpr int kRun = 64;
  constexpr float kRounding = 1e-5f;  // covers this function's own, and lengths that are not quite 1
  const int rows = headers.scales.size();
  const float scale = queries.scale(query), error = queries.error(query);
  float *floors = state.floors + int64_t(query) * state.count, *floors_end = floors + state.count;
  int32_t offset = 0;  // what the 128 in each of a row's bytes adds to its product
  for (int i = 0; i < queries.width; ++i) offset += 128 * (queries.bytes(query)[i] - 128);

  double total = 0, squares = 0;
  for (int start = 0; start < rows; start += kRun) {
    const int size = std::min(kRun, rows - start);
    const float *scales = &headers.scales[start], *errors = &headers.errors[start], floor = floors[0];
    float estimates[kRun], bounds[kRun];
    int reaching = 0;
#pragma omp simd reduction(+ : total, squares, reaching)
    for (int i = 0; i < size; ++i) {
      estimates[i] = float(products[start + i] - offset) * scale * scales[i];
      bounds[i] = error + errors[i] * (1 + error) + kRounding;
      total += estimates[i], squares += double(estimates[i]) * estimates[i];
      reaching += estimates[i] + bounds[i] >= floor;
    }
    for (int i = 0; reaching && i < size; ++i) {
      if (estimates[i] + bounds[i] < floors[0]) continue;
      listed.push_back({query, start + i, estimates[i] + bounds[i]});
      if (estimates[i] - bounds[i] > floors[0]) {
        std::pop_heap(floors, floors_end, std::greater<>());
        floors_end[-1] = estimates[i] - bounds[i];
        std::push_heap(floors, floors_end, std::greater<>());
      }
    }
  }
  state.sums[2 * query] += total, state.sums[2 * query + 1] += squares;
  const auto passed = [&](const Candidate& candidate) { return candidate.ceiling < floors[0]; };
  listed.erase(std::remove_if(listed.begin(), listed.end(), passed), listed.end());
  if ((state.quota[query] -= listed.size()) < 0) listed.clear();
}

// Each product is exact in float64, and the lanes are summed in a fixed order. So equal rows get equal scores
// wherever they lie, and on whichever CPU.
MID_VECTORISED float dot(const float* __restrict a, const float* __restrict b, int width) {
  constexpr int kLanes = 32;
  double lanes[kLanes] = {}, rest = 0;
  int i = 0;
  for (; i + kLanes <= width; i += kLanes)
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += double(a[i + lane]) * b[i + lane];
  for (; i < width; ++i) rest += double(a[i]) * b[i];
  for (int half = kLanes / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  return float(lanes[0] + rest);
}

}  // namespace

std::vector<Candidate> shortlist(const Codes& gallery, const Codes& queries, const ScanState& state, int threads) {
  const int64_t pitch = gallery.rows + 16;  // not a power of two, which would put every query's in one cache set
  const std::unique_ptr<int32_t[]> products(new int32_t[queries.rows * pitch]);
  Headers headers{std::vector<float>(gallery.rows), std::vector<float>(gallery.rows)};
  auto multiply_by_all = &multiply_all<int16_t>;
#ifdef MID_HAS_AVX512
  if (use_avx512()) multiply_by_all = &multiply_all<int8_t>;
#endif
  multiply_by_all(gallery, queries, products.get(), pitch, headers, threads);

  std::vector<std::vector<Candidate>> each(queries.rows);
#pragma omp parallel for num_threads(threads) if (queries.rows > 1)
  for (int query = 0; query < queries.rows; ++query)
    select(products.get() + query * pitch, headers, queries, query, state, each[query]);
  std::vector<Candidate> all;
  for (const auto& listed : each) all.insert(all.end(), listed.begin(), listed.end());
  return all;
}

void score_pairs(const Matrix& queries, const Matrix& gallery, const int32_t* query_rows, const int32_t* gallery_rows,
                 int64_t pairs, float* scores, int threads) {
  const int64_t width = gallery.width;
#pragma omp parallel for num_threads(threads) if (pairs * width >= 16 * kFewestScoresToShare)
  for (int64_t pair = 0; pair < pairs; ++pair)
    scores[pair] = dot(queries.data + query_rows[pair] * width, gallery.data + gallery_rows[pair] * width, width);
}

void score_all(const Matrix& queries, const Matrix& gallery, float* scores, int threads) {
  const int64_t width = gallery.width;
#pragma omp parallel for num_threads(threads) if (queries.rows * gallery.rows * width >= 16 * kFewestScoresToShare)
  for (int64_t begin = 0; begin < gallery.rows; begin += kTile)
    for (int64_t query = 0; query < queries.rows; ++query)
      for (int64_t row = begin; row < std::min(begin + kTile, gallery.rows); ++row)
        scores[query * gallery.rows + row] = dot(queries.data + query * width, gallery.data + row * width, width);
}

}  // namespace mid_fast
