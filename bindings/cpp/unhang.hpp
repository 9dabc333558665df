// unhang for C++17.
#pragma once

#include <unhang.h>
