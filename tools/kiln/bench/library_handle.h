#pragma once

#include <dlfcn.h>

#include <string>

#include "runtime/error.h"

namespace kiln::bench {

/// A shared library whose C functions return a status that is 0 on success. It is never closed.
class LibraryHandle {
 public:
  /// Opens the first of `names` that loads. `explain` puts a status into words.
  LibraryHandle(std::initializer_list<const char*> names, std::string (*explain)(void*, int))
      : explain_(explain) {
    std::string first_cause;
    for (const char* name : names) {
      handle_ = dlopen(name, RTLD_NOW | RTLD_LOCAL);
      if (handle_) return;
      if (first_cause.empty()) first_cause = dlerror();
    }
    throw Error(first_cause, Error::Kind::failure);
  }

  /// The arguments' types are the prototype, so each must have its parameter's exact width.
  template <class... Arguments>
  int status_of(const char* function, Arguments... arguments) const {
    void* address = dlsym(handle_, function);
    if (!address) throw Error(std::string(function) + " is missing", Error::Kind::failure);
    return reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
  }

  template <class... Arguments>
  void call(const char* function, Arguments... arguments) const {
    if (const int status = status_of(function, arguments...); status != 0)
      throw Error(function + (": " + explain_(handle_, status)), Error::Kind::failure);
  }

 private:
  void* handle_ = nullptr;
  std::string (*explain_)(void*, int);
};

}  // namespace kiln::bench
