// A search runs on the CPU alone, so it takes NumPy's arrays; see mid_fast/ops/search.py.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "search.h"

namespace py = pybind11;

namespace mid_fast {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the arrays of a search do not fit one another");
}

Codes codes_of(const Array<uint8_t>& array) {
  require(array.ndim() == 2 && array.shape(1) > Codes::kHeader && array.shape(0) <= INT32_MAX);
  return {array.data(), array.shape(0), int(array.shape(1)) - Codes::kHeader};
}

Matrix matrix_of(const Array<float>& array) {
  require(array.ndim() == 2);
  return {array.data(), array.shape(0), int(array.shape(1))};
}

template <class Index>
bool within(const Array<Index>& indices, int64_t size) {
  return std::all_of(indices.data(), indices.data() + indices.size(), [&](Index i) { return 0 <= i && i < size; });
}

Array<Candidate> bound_shortlist(Array<uint8_t> gallery, std::optional<Array<int64_t>> chosen, Array<uint8_t> queries,
                                 Array<float> floors, Array<double> sums, Array<int64_t> quota, int threads) {
  Codes rows = codes_of(gallery), asked = codes_of(queries);
  if (chosen) {
    require(within(*chosen, rows.rows));
    rows.chosen = chosen->data(), rows.rows = chosen->size();
  }
  require(rows.width == asked.width && floors.ndim() == 2 && floors.shape(0) == asked.rows && floors.shape(1) > 0);
  require(sums.size() == 2 * asked.rows && quota.size() == asked.rows);
  const ScanState state{floors.mutable_data(), sums.mutable_data(), quota.mutable_data(), int(floors.shape(1))};
  std::vector<Candidate> listed;
  {
    py::gil_scoped_release unlocked;
    listed = shortlist(rows, asked, state, threads);
  }
  return Array<Candidate>(listed.size(), listed.data());
}

Array<float> bound_score_pairs(Array<float> queries, Array<float> gallery, Array<int32_t> query_rows,
                               Array<int32_t> gallery_rows, int threads) {
  const Matrix asked = matrix_of(queries), rows = matrix_of(gallery);
  const int64_t pairs = query_rows.size();
  require(asked.width == rows.width && gallery_rows.size() == pairs);
  require(within(query_rows, asked.rows) && within(gallery_rows, rows.rows));
  Array<float> scores(pairs);
  {
    py::gil_scoped_release unlocked;
    score_pairs(asked, rows, query_rows.data(), gallery_rows.data(), pairs, scores.mutable_data(), threads);
  }
  return scores;
}

Array<float> bound_score_all(Array<float> queries, Array<float> gallery, int threads) {
  const Matrix asked = matrix_of(queries), rows = matrix_of(gallery);
  require(asked.width == rows.width);
  Array<float> scores({asked.rows, rows.rows});
  {
    py::gil_scoped_release unlocked;
    score_all(asked, rows, scores.mutable_data(), threads);
  }
  return scores;
}

}  // namespace

void bind_search(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(Candidate, query, row, ceiling);
  // The state is changed in place, so a converted copy of it would be a silent fault.
  module.def("shortlist", &bound_shortlist, py::arg("gallery"), py::arg("chosen"), py::arg("queries"),
             py::arg("floors").noconvert(), py::arg("sums").noconvert(), py::arg("quota").noconvert(),
             py::arg("threads"));
  module.def("score_pairs", &bound_score_pairs);
  module.def("score_all", &bound_score_all);
}

}  // namespace mid_fast
