#pragma once

#include <map>
#include <string>
#include <vector>

#include "compiler/ir/facts.h"

namespace kiln::detail {

/// The layouts that the compiler gives tiles, for `to_string`. They depend on the whole launch, so
/// one trace asks for them, and the traces after `find` get them.
class TileLayouts {
 public:
  /// Empty before `find`, and for a tile that no registers hold.
  std::string of(mlir::Value tile, mlir::OpBuilder& builder);
  bool is_asked() const { return is_asked_; }
  /// Runs the passes on the trace that asked, and uses it up.
  void find(mlir::ModuleOp module);

 private:
  /// Tiles of one line and type, as an unrolled loop makes them, in the order of their questions.
  struct Answers {
    std::vector<std::string> layouts;
    size_t next = 0;
  };
  using Key = std::pair<const void*, const void*>;
  static Key key_of(mlir::Location where, mlir::Type type);

  bool is_asked_ = false, is_found_ = false;
  std::map<Key, Answers> answers_;
};

}  // namespace kiln::detail
