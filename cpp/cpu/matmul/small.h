// Many products of small matrices, such as points times a rotation. Each gets a lane.
#pragma once

#include "cpu/runtime/kernel.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

// Returns false, having done nothing, if the products are not of that kind.
bool run_small_products(const Problem& dots, const Kernel& kernel, const Staging& staging,
                        Threads& threads);

}  // namespace jaxreduce::cpu
