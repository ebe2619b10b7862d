// All the families of JR_FOR_EACH_FAMILY, for a unit that compiles a little of each.
#pragma once

#include "reducers/average.h"
#include "reducers/distance.h"
#include "reducers/exponentials.h"
#include "reducers/logsumexp.h"
#include "reducers/moments.h"
#include "reducers/norm.h"
#include "reducers/product.h"
#include "reducers/select.h"
#include "reducers/softmax.h"
#include "reducers/sum.h"
#include "reducers/variance.h"
