// Exact search that reads a quarter of the bytes. mid_fast/ops/search.py describes the codes, and derives the bound.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace mid_fast {

// Rows of a float scale, a float error, and `width` bytes that each hold a whole number plus 128.
struct Codes {
  static constexpr int kHeader = 2 * sizeof(float);
  const uint8_t* data;
  int64_t rows;
  int width;
  const int64_t* chosen = nullptr;  // where in `data` each row is, unless they are simply its first

  const uint8_t* bytes(int64_t row) const { return data + (chosen ? chosen[row] : row) * (kHeader + width) + kHeader; }
  float scale(int64_t row) const { return header(row, 0); }
  float error(int64_t row) const { return header(row, 1); }

 private:
  float header(int64_t row, int field) const {
    float value;
    std::memcpy(&value, bytes(row) - kHeader + field * sizeof value, sizeof value);
    return value;
  }
};

// What a scan has learned so far, for each query. It is carried from one part of a gallery to the next.
struct ScanState {
  float* floors;   // (queries, count): the best lower bounds, as a heap with the least first
  double* sums;    // (queries, 2): of the estimates, and of their squares
  int64_t* quota;  // (queries): how many more rows it may list. One that goes below 0 lists no more.
  int count;
};

struct Candidate {
  int32_t query, row;
  float ceiling;  // the most that its cosine can be
};

// The rows that may be among each query's best `count`, by query and then row.
std::vector<Candidate> shortlist(const Codes& gallery, const Codes& queries, const ScanState& state, int threads);

struct Matrix {
  const float* data;
  int64_t rows;
  int width;
};

// scores[i] = queries[query_rows[i]] · gallery[gallery_rows[i]], summed in float64 and then rounded.
void score_pairs(const Matrix& queries, const Matrix& gallery, const int32_t* query_rows, const int32_t* gallery_rows,
                 int64_t pairs, float* scores, int threads);

// The same for every pair: `scores` is (queries, gallery).
void score_all(const Matrix& queries, const Matrix& gallery, float* scores, int threads);

}  // namespace mid_fast
