#include <array>
#include <random>

#include "tests/kernels/product_reference.h"

namespace kiln::test {
namespace {

/// Depth, height and width; a case with fewer axes uses the last ones.
using Triple = std::array<int64_t, 3>;

struct Conv {
  int spatial = 2;
  int64_t batch = 2, inputs = 8, outputs = 8;  ///< Channels are for each group.
  Triple size{1, 9, 7}, kernel{1, 3, 3}, stride{1, 1, 1}, padding{}, dilation{1, 1, 1}, extra{};
  int64_t groups = 1;
  bool transposed = false, channels_last = true;
  DType type = bf16;
  std::string target = "sm_90a";
  int blockings = 0;
  bool backward = false;
  bool has_nan = false;  ///< In the second group, from which it must not leak.
};

int64_t volume(const Triple& t) { return t[0] * t[1] * t[2]; }
Triple point(int64_t index, const Triple& t) {
  return {index / t[2] / t[1], index / t[2] % t[1], index % t[2]};
}

/// The shape and the indices of a [first, channels, extents] tensor, in the case's order.
struct Order {
  const Conv& c;
  int64_t first, channels;
  Triple extents;

  std::vector<int64_t> shape() const {
    std::vector<int64_t> all{first};
    all.insert(all.end(), extents.end() - c.spatial, extents.end());
    all.insert(c.channels_last ? all.end() : all.begin() + 1, channels);
    return all;
  }
  int64_t operator()(int64_t n, int64_t channel, int64_t place) const {
    return c.channels_last ? (n * volume(extents) + place) * channels + channel
                           : (n * channels + channel) * volume(extents) + place;
  }
};

/// Where `tap` takes place `coarse` of the strided side on the other side, or -1.
int64_t fine_place(const Conv& c, const Triple& coarse, const Triple& tap, const Triple& extents) {
  int64_t place = 0;
  for (int a = 0; a < 3; ++a) {
    const int64_t i = coarse[a] * c.stride[a] - c.padding[a] + tap[a] * c.dilation[a];
    if (i < 0 || i >= extents[a]) return -1;
    place = place * extents[a] + i;
  }
  return place;
}

void check_conv(const Conv& c) {
  Triple out;
  for (int a = 0; a < 3; ++a) {
    const int64_t span = (c.kernel[a] - 1) * c.dilation[a] + 1 - 2 * c.padding[a];
    out[a] = c.transposed ? (c.size[a] - 1) * c.stride[a] + span + c.extra[a]
                          : (c.size[a] - span) / c.stride[a] + 1;
  }
  const Order x_at{c, c.batch, c.groups * c.inputs, c.size},
      y_at{c, c.batch, c.groups * c.outputs, out};
  const Order w_at{c, c.transposed ? x_at.channels : y_at.channels,
                   c.transposed ? c.outputs : c.inputs, c.kernel};
  Data x = normal(c.type, x_at.shape());
  if (c.has_nan) x.values[x_at(0, c.inputs, 0)] = nan;
  const Data w = normal(c.type, w_at.shape()), bias = normal(c.type, {y_at.channels});

  const Data grad = normal(c.type, y_at.shape());
  std::vector<double> y(grad.values.size()), dx(x.values.size()), dw(w.values.size()),
      db(y_at.channels);
  const auto add_tap = [&](int64_t n, int64_t o, int64_t tap, int64_t from, int64_t to) {
    for (int64_t i = 0; i < c.inputs; ++i) {
      const int64_t channel = o / c.outputs * c.inputs + i;
      const int64_t of_x = x_at(n, channel, from), of_y = y_at(n, o, to);
      const int64_t of_w = c.transposed ? w_at(channel, o % c.outputs, tap) : w_at(o, i, tap);
      y[of_y] += x.values[of_x] * w.values[of_w];
      dx[of_x] += grad.values[of_y] * w.values[of_w];
      dw[of_w] += grad.values[of_y] * x.values[of_x];
    }
  };
  const Triple &coarse = c.transposed ? c.size : out, &fine = c.transposed ? out : c.size;
  for (int64_t plane = 0; plane < c.batch * y_at.channels; ++plane) {
    const int64_t n = plane / y_at.channels, o = plane % y_at.channels;
    for (int64_t place = 0; place < volume(out); ++place) {
      y[y_at(n, o, place)] = bias.values[o];
      db[o] += grad.values[y_at(n, o, place)];
    }
    for (int64_t pair = 0; pair < volume(coarse) * volume(c.kernel); ++pair) {
      const int64_t place = pair / volume(c.kernel), tap = pair % volume(c.kernel);
      const int64_t other = fine_place(c, point(place, coarse), point(tap, c.kernel), fine);
      if (other >= 0)
        add_tap(n, o, tap, c.transposed ? place : other, c.transposed ? other : place);
    }
  }

  Trial trial{c.transposed ? "conv_transpose" : "conv",
              {x, w},
              {{"groups", c.groups}, {"channels_last", c.channels_last}},
              Storage::dense,
              c.target,
              {{"bias", bias}}};
  const auto set = [&](const std::array<const char*, 3>& names, const Triple& values) {
    for (int a = 3 - c.spatial; a < 3; ++a) trial.settings.push_back({names[a], values[a]});
  };
  set({"stride_d", "stride_h", "stride"}, c.stride);
  set({"padding_d", "padding_h", "padding"}, c.padding);
  set({"dilation_d", "dilation_h", "dilation"}, c.dilation);
  if (c.transposed) set({"output_padding_d", "output_padding_h", "output_padding"}, c.extra);
  check_blockings(trial, c.blockings, y);
  if (!c.backward) return;
  trial.kernel += "_backward";
  trial.inputs.insert(trial.inputs.begin(), grad);
  for_each_result(trial, [&](const std::vector<Data>& found) {
    check_close(found[0], dx);
    check_close(found[1], dw);
    check_close(found[2], db);
  });
}

}  // namespace

TEST_CASE("conv takes strides, padding, dilation and groups on 1 to 3 axes") {
  check_conv({.batch = 3, .inputs = 72, .outputs = 248, .padding = {0, 1, 1}, .blockings = 11});
  check_conv({.inputs = 16,
              .size = {1, 13, 18},
              .kernel = {1, 2, 3},
              .stride = {1, 3, 2},
              .padding = {0, 0, 3},
              .dilation = {1, 2, 1},
              .groups = 3});
  check_conv({.spatial = 1,
              .inputs = 3,
              .outputs = 5,
              .size = {1, 1, 301},
              .kernel = {1, 1, 5},
              .stride = {1, 1, 2},
              .channels_last = false,
              .type = f16});
  check_conv({.spatial = 3,
              .size = {5, 4, 6},
              .kernel = {2, 3, 1},
              .stride = {2, 1, 1},
              .padding = {1, 2, 0}});
  check_conv({.inputs = 1, .outputs = 2, .groups = 4, .channels_last = false, .type = f32});
  check_conv({.batch = 0});
}

TEST_CASE("conv has paths of its own for depthwise and pointwise layers") {
  check_conv({.inputs = 1, .outputs = 1, .stride = {1, 2, 1}, .padding = {0, 1, 1}, .groups = 75});
  check_conv({.inputs = 1,
              .outputs = 1,
              .stride = {1, 2, 3},
              .groups = 5,
              .transposed = true,
              .channels_last = false,
              .type = f32});
  check_conv({.batch = 5, .inputs = 72, .outputs = 40, .kernel = {1, 1, 1}});
  check_conv({.inputs = 24, .kernel = {1, 1, 1}, .groups = 2});
}

TEST_CASE("conv moves taps into channels that are few") {
  check_conv({.inputs = 3,
              .outputs = 24,
              .size = {1, 21, 18},
              .kernel = {1, 7, 7},
              .stride = {1, 2, 2},
              .padding = {0, 3, 3},
              .backward = true});
  check_conv({.inputs = 3,
              .size = {1, 16, 11},
              .kernel = {1, 5, 5},
              .stride = {1, 5, 5},
              .channels_last = false,
              .backward = true});
  check_conv({.inputs = 24,
              .size = {1, 6, 8},
              .kernel = {1, 2, 2},
              .stride = {1, 2, 2},
              .backward = true});
}

TEST_CASE("small groups share a tile, and keep their NaNs to themselves") {
  for (const bool has_nan : {false, true}) {
    check_conv({.inputs = 4,
                .outputs = 4,
                .padding = {0, 1, 1},
                .groups = 32,
                .backward = true,
                .has_nan = has_nan});
    check_conv({.inputs = 24,
                .outputs = 40,
                .stride = {1, 2, 1},
                .groups = 2,
                .transposed = true,
                .has_nan = has_nan});
  }
}

TEST_CASE("depthwise convolutions have both gradients") {
  check_conv({.inputs = 1,
              .outputs = 1,
              .size = {1, 5, 14},
              .kernel = {1, 7, 7},
              .padding = {0, 3, 3},
              .groups = 96,
              .backward = true,
              .has_nan = true});
  check_conv({.inputs = 1,
              .outputs = 1,
              .size = {1, 10, 33},
              .stride = {1, 2, 2},
              .dilation = {1, 1, 3},
              .groups = 64,
              .channels_last = false,
              .backward = true});
  check_conv({.spatial = 1,
              .inputs = 1,
              .outputs = 1,
              .size = {1, 1, 70},
              .kernel = {1, 1, 31},
              .padding = {0, 0, 15},
              .groups = 10,
              .backward = true});
}

TEST_CASE("conv's gradients sum over many places, and reach inputs that no window has") {
  check_conv({.batch = 5,
              .inputs = 72,
              .outputs = 136,
              .size = {1, 30, 32},
              .stride = {1, 2, 2},
              .backward = true});
  check_conv({.inputs = 16,
              .dilation = {1, 3, 2},
              .extra = {0, 2, 1},
              .transposed = true,
              .type = f32,
              .backward = true});
  check_conv({.batch = 0, .backward = true});
}

TEST_CASE("conv gathers what TMA cannot reach") {
  check_conv({.size = {1, 30, 25}, .stride = {1, 9, 1}, .padding = {0, 1, 1}});
  check_conv({.inputs = 24, .groups = 2});
  for (const char* target : {"sm_80", "sm_100a", "sm_120a"})
    check_conv({.inputs = 40, .stride = {1, 2, 1}, .padding = {0, 1, 1}, .target = target});
}

TEST_CASE("conv_transpose gives each phase its own taps") {
  check_conv({.padding = {0, 1, 0}, .transposed = true});
  check_conv({.inputs = 16,
              .kernel = {1, 4, 3},
              .stride = {1, 2, 3},
              .padding = {0, 1, 4},
              .dilation = {1, 1, 2},
              .extra = {0, 1, 2},
              .groups = 2,
              .transposed = true});
  check_conv({.spatial = 1,
              .inputs = 5,
              .outputs = 3,
              .size = {1, 1, 70},
              .kernel = {1, 1, 2},
              .stride = {1, 1, 4},
              .dilation = {1, 1, 2},
              .transposed = true,
              .channels_last = false});
  check_conv({.spatial = 3,
              .size = {3, 2, 4},
              .kernel = {2, 1, 3},
              .stride = {2, 2, 2},
              .padding = {0, 0, 1},
              .transposed = true,
              .target = "sm_80"});
}

TEST_CASE("random convolutions match their definition") {
  const char* wanted = std::getenv("KILN_RANDOM_CONVOLUTIONS");
  std::mt19937 engine(1);
  const auto from = [&](int64_t low, int64_t high) -> int64_t {
    return low + engine() % (high - low + 1);
  };
  for (int number = 0; number < (wanted ? std::stoi(wanted) : 8); ++number) {
    Conv c{.spatial = static_cast<int>(from(1, 3)),
           .batch = from(1, 3),
           .inputs = std::array{1, 3, 8, 40}[from(0, 3)],
           .outputs = std::array{1, 5, 16, 72}[from(0, 3)],
           .size = {1, 1, 1},
           .kernel = {1, 1, 1},
           .groups = from(1, 3),
           .transposed = from(0, 1) == 1,
           .channels_last = from(0, 1) == 1,
           .backward = number % 2 == 0};
    for (int a = 3 - c.spatial; a < 3; ++a) {
      c.kernel[a] = from(1, 3), c.stride[a] = from(1, 3), c.dilation[a] = from(1, 2);
      const int64_t span = (c.kernel[a] - 1) * c.dilation[a] + 1;
      c.padding[a] = from(0, c.transposed ? (span - 1) / 2 : span);
      c.size[a] = (c.transposed ? 1 : span) + from(0, 12 / c.spatial / c.spatial);
      c.extra[a] = c.transposed ? from(0, c.stride[a] - 1) : 0;
    }
    INFO("case " << number);
    check_conv(c);
  }
}

TEST_CASE("conv names what is wrong with its arguments") {
  const Data x = normal(f32, {1, 4, 5}), w = normal(f32, {6, 4, 3});
  check_refused({"conv", {x, w}, {{"stride", 0}}}, "stride and dilation");
  check_refused({"conv", {x, w}, {{"stride_h", 2}}}, "that x does not have");
  check_refused(
      {"conv", {normal(f32, {1, 4, 5, 5}), normal(f32, {6, 4, 3, 3})}, {{"padding_h", -1}}},
      "padding from 0");
  check_refused({"conv", {x, w}, {{"dilation", 3}}}, "does not fit");
  check_refused({"conv", {x, w}, {{"groups", 2}}}, "input channels");
  check_refused({"conv_transpose", {x, normal(f32, {4, 2, 3})}, {{"output_padding", 1}}},
                "less than");
}

}  // namespace kiln::test
