// All the test framework that a few small programs need.
#pragma once

#include <cstdio>
#include <cstdlib>

#define CHECK(condition)                                                             \
  do {                                                                               \
    if (!(condition)) {                                                              \
      std::fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition); \
      std::_Exit(1);                                                                 \
    }                                                                                \
  } while (false)

// Defines a test, which runs before main().
#define TEST(name)                                                \
  static void name();                                             \
  static const int name##_ran = (name(), std::puts("ok " #name)); \
  static void name()

int main() { return 0; }
