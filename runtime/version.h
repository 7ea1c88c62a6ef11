#pragma once

// The build and the Python package read the version from here. It is valid C too.

/// Kiln's version. Until 1.0, each minor version has its own ABI.
#define KILN_VERSION_MAJOR 0
#define KILN_VERSION_MINOR 2
#define KILN_VERSION_PATCH 0

#define KILN_DETAIL_QUOTE(text) #text
#define KILN_DETAIL_TEXT(number) KILN_DETAIL_QUOTE(number)
/// The suffix of the shared libraries' names, such as "1.2".
#define KILN_ABI_STRING \
  KILN_DETAIL_TEXT(KILN_VERSION_MAJOR) "." KILN_DETAIL_TEXT(KILN_VERSION_MINOR)
/// Such as "1.2.3".
#define KILN_VERSION_STRING KILN_ABI_STRING "." KILN_DETAIL_TEXT(KILN_VERSION_PATCH)
/// For comparisons: 1.2.3 is 10203.
#define KILN_VERSION (KILN_VERSION_MAJOR * 10000 + KILN_VERSION_MINOR * 100 + KILN_VERSION_PATCH)
