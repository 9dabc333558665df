#include <unhang/once.hpp>

#include <cstdio>

int main() {
  unhang::once("greeting", [] { std::puts(unhang_version()); });
}
