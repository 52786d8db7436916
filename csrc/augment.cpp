// `ops.augment` on a CPU, in one pass over the output. mid_fast/ops/images.py defines it and checks the shapes.
#include <pybind11/numpy.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace py = pybind11;

namespace mid_fast {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

using Pixel = float __attribute__((vector_size(16)));  // red, green, blue and an unused lane
using Lanes = int32_t __attribute__((vector_size(16)));

struct Geometry {
  int32_t down, across, flip, top, bottom, left, right;
};

// The colour map and the normalisation of one image. Each input channel's term is looked up, since it has 256 values.
class Colours {
 public:
  Colours(const float* map, const float* norm)
      : offset_{map[3], map[7], map[11]}, mean_{norm[0], norm[1], norm[2]}, std_{norm[3], norm[4], norm[5], 1} {
    int source[3] = {};  // the input channel of each output channel
    for (int lane = 0; lane < 3; ++lane) {
      const float* row = map + 4 * lane;
      mixes |= (row[0] != 0) + (row[1] != 0) + (row[2] != 0) > 1;
      source[lane] = row[1] != 0 ? 1 : row[2] != 0 ? 2 : 0;
    }
    for (int channel = 0; channel < 3; ++channel) {
      const auto own = Lanes{source[0], source[1], source[2]} == channel;
      for (int level = 0; level < 256; ++level) {
        const Pixel term = Pixel{map[channel], map[4 + channel], map[8 + channel]} * (level / 255.0f);
        terms_[channel][level] = mixes ? term : own ? finished(term) : Pixel{};
      }
    }
  }

  // Unless the map `mixes` channels, as turning grey does, the tables hold finished values.
  template <bool kMixes>
  Pixel of(const uint8_t* rgb) const {
    const Pixel sum = terms_[0][rgb[0]] + terms_[1][rgb[1]] + terms_[2][rgb[2]];
    return kMixes ? finished(sum) : sum;
  }

  Pixel black() const { return (Pixel{} - mean_) / std_; }

  bool mixes = false;

 private:
  Pixel finished(Pixel sum) const {
    const Pixel zero{}, one = zero + 1, value = sum + offset_;
    const Pixel positive = zero > value ? zero : value;  // in this order, a NaN stays one
    return ((one < positive ? one : positive) - mean_) / std_;
  }

  Pixel terms_[3][256], offset_, mean_, std_;
};

template <int kLanes = 3>
void store(float* out, Pixel value) {
  std::memcpy(out, &value, kLanes * sizeof(float));
}

template <bool kMixes>
void augment_image(const uint8_t* image, int64_t height, int64_t width, Geometry g, const Colours& colours,
                   float* out) {
  const auto column = [&](int64_t x) { return std::clamp<int64_t>(x, 0, width); };
  // Output column x reads column `origin + step * x`, which is in the image for x from `begin` to `end`.
  const int64_t step = g.flip > 0 ? -1 : 1, origin = (g.flip > 0 ? width - 1 : 0) + g.across;
  const int64_t first = g.flip > 0 ? g.across : -int64_t(g.across), begin = column(first), end = column(first + width);
  const Pixel black = colours.black();
  for (int64_t y = 0; y < height; ++y, out += 3 * width) {
    const int64_t from = y + g.down;
    const auto pixel = [&](int64_t x) { return colours.of<kMixes>(image + 3 * (from * width + origin + step * x)); };
    int64_t x = 0;
    if (0 <= from && from < height && begin < end) {
      for (; x < begin; ++x) store(out + 3 * x, black);
      for (; x < end - 1; ++x) store<4>(out + 3 * x, pixel(x));  // the next pixel overwrites the unused lane
      store(out + 3 * x, pixel(x)), ++x;
    }
    for (; x < width; ++x) store(out + 3 * x, black);
    if (g.top <= y && y < g.bottom && g.left < g.right)
      std::fill(out + 3 * column(g.left), out + 3 * column(g.right), 0.0f);
  }
}

void augment(Array<uint8_t> pixels, Array<int64_t> rows, Array<int32_t> geometry, Array<float> colour,
             Array<float> norm, Array<float> out, int threads) {
  const int64_t count = rows.size(), height = pixels.shape(1), width = pixels.shape(2), size = 3 * height * width;
  if (pixels.size() != pixels.shape(0) * size || geometry.size() != 7 * count || colour.size() != 12 * count ||
      norm.size() != 6 || out.size() != count * size)
    throw std::invalid_argument("augment: the arrays do not fit one another");
  if (!std::all_of(rows.data(), rows.data() + count, [&](int64_t row) { return 0 <= row && row < pixels.shape(0); }))
    throw py::index_error("augment: a row is out of range");

  float* images = out.mutable_data();
  py::gil_scoped_release unlocked;
#pragma omp parallel for num_threads(threads) if (count > 1)
  for (int64_t i = 0; i < count; ++i) {
    Geometry g;
    std::memcpy(&g, geometry.data() + 7 * i, sizeof g);
    const Colours colours(colour.data() + 12 * i, norm.data());
    const auto run = colours.mixes ? augment_image<true> : augment_image<false>;
    run(pixels.data() + rows.data()[i] * size, height, width, g, colours, images + i * size);
  }
}

}  // namespace

void bind_augment(py::module_& module) {
  module.def("augment", &augment, py::arg("pixels"), py::arg("rows"), py::arg("geometry"), py::arg("colour"),
             py::arg("norm"), py::arg("out").noconvert(), py::arg("threads"));
}

}  // namespace mid_fast
