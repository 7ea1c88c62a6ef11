#pragma once

#include <string>
#include <string_view>

namespace kiln::cli {

struct Embedding {
  std::string header, source;
};

/// C++ that holds `bundle`, with a typed function for each kernel in a namespace made from `stem`.
/// The source includes the header as `stem`.h.
Embedding embed(std::string_view bundle, const std::string& stem);

}  // namespace kiln::cli
