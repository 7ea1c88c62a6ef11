#pragma once

#include <deque>
#include <map>
#include <random>
#include <string>

#include "dsl/kiln.h"
#include "tests/dsl/host_tile.h"

// A random program for one block, which can be traced and also run on the host. Its floats are
// whole numbers small enough to be exact, so results must be equal in any order of evaluation.
namespace kiln::test {

/// The values and tensors of a run, by number.
struct Traced {
  std::map<int, Value> values;
  std::map<int, Var> variables;
  std::vector<Tensor> tensors;
  Values scalars;

  const Value& operator[](int id) const { return values.at(id); }
};
struct Hosted {
  std::map<int, HostTile> values, variables;
  std::vector<HostTile> tensors;

  const HostTile& operator[](int id) const { return values.at(id); }
  int64_t scalar(int id) const { return static_cast<int64_t>(values.at(id).values.at(0)); }
};

struct Step {
  std::function<void(Traced&)> trace;
  /// Gives false to leave the innermost loop.
  std::function<bool(Hosted&)> run;
};

/// A tensor argument, inside an allocation of `span` elements.
struct Placement {
  Index strides;
  int64_t offset = 0, span = 0;
};

class RandomProgram {
 public:
  explicit RandomProgram(uint64_t seed);

  void trace(const std::vector<Tensor>& arguments, const Values& scalar_arguments) const;
  /// The tensors afterwards.
  std::vector<HostTile> run() const;

  std::string target, text;
  int warps = 4;
  /// The last is a log, which receives every value that nothing else uses.
  std::vector<HostTile> tensors;
  std::vector<Placement> placements;
  std::vector<HostTile> scalars;  ///< The call's run-time numbers.

 private:
  /// What is known of a value before the program runs.
  struct Slot {
    int id = 0;
    DType dtype = i32;
    Shape shape;
    Number bound = 0;  ///< Of a float's size.

    int rank() const { return static_cast<int>(shape.size()); }
  };
  using Steps = std::vector<Step>;
  using Element = std::function<Number(const Hosted&, const Index&)>;
  struct Window;

  static constexpr Number memory_bound = 15;
  static constexpr int64_t most_elements = 2048;

  // random_program.cpp: choices, and control flow.
  int64_t between(int64_t low, int64_t high);
  bool chance(int percent) { return between(0, 99) < percent; }
  template <class T>
  T one_of(const std::vector<T>& options) {
    return options[between(0, std::ssize(options) - 1)];
  }
  DType any_dtype();
  Shape any_shape(int rank);
  /// `shape` with some extents of 1, and maybe fewer axes.
  Shape thinned(Shape shape);
  Slot define(const std::string& what, Slot slot, const std::function<Value(const Traced&)>& trace,
              const Element& element);
  /// Gives its number. One that is `dense` is row-major and aligned, as TMA needs.
  int add_tensor(DType dtype, const Shape& shape, bool dense = false);
  Steps region(int length, const std::function<void()>& first = {});
  void statement();
  void assign();
  void branch();
  void repeat();
  void log(const Slot& slot);

  // random_values.cpp: operands, and operations on tiles.
  Slot any_value(int least_rank = 0);
  Slot value_of(const Shape& shape);
  Slot broadcasting_to(const Shape& shape);
  Slot converted(Slot x, DType dtype);
  /// `x` made to lie from `low` to `high`, as an i32.
  Slot limited(const Slot& x, int64_t low, int64_t high);
  Slot condition(const Shape& shape);
  Slot small_scalar(int64_t low, int64_t high);
  /// A value that memory or a variable of this type can hold.
  Slot storable(const Shape& shape, DType dtype);
  Slot computed(const Shape& shape);
  void arithmetic();
  void reduction();
  void rearrangement();
  void product();
  /// Arithmetic on the call's scalars and extents, which the compiler leaves to the host.
  Slot host_scalar();

  // random_accesses.cpp
  Window any_window(const Shape& shape, bool distinct);
  /// Narrows the window's tensor to a slice, which may be empty or known only on the device.
  void slice_of(Window& window, const Shape& extents);
  Slot loaded(const Shape& shape);
  void stored();
  void atomic_update();
  /// A loop of products, some under a condition, from tensors of their own to a slice of another.
  void tiled_product();

  std::mt19937_64 engine_;
  Steps program_, *steps_ = nullptr;
  std::vector<Slot> visible_, variables_;
  std::vector<bool> used_;
  int depth_ = 0, loops_ = 0;
  int64_t logged_ = 0;
};

}  // namespace kiln::test
