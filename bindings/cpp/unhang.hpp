// unhang for C++17: everything that needs no other library. See also <unhang/mpi.hpp>.
//
// Handles are move-only. Their destructors stop what they own, and never wait without a bound.
// Every other method may be called from several threads at once.
#pragma once

#include <unhang.h>

#include <unhang/census.hpp>
#include <unhang/duration.hpp>
#include <unhang/error.hpp>
#include <unhang/guard.hpp>
#include <unhang/map.hpp>
#include <unhang/once.hpp>
#include <unhang/pool.hpp>
#include <unhang/prefetch.hpp>
#include <unhang/progress.hpp>
#include <unhang/queue.hpp>
#include <unhang/rank.hpp>
#include <unhang/run.hpp>
#include <unhang/section.hpp>
#include <unhang/status.hpp>
