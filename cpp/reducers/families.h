// All the families of JR_FOR_EACH_FAMILY, for a unit that compiles a little of each.
#pragma once

#include "reducers/average.h"
#include "reducers/complex_variance.h"
#include "reducers/distance.h"
#include "reducers/logsumexp.h"
#include "reducers/norm.h"
#include "reducers/prod.h"
#include "reducers/select.h"
#include "reducers/softmax.h"
#include "reducers/sum.h"
#include "reducers/variance.h"
#include "reducers/weighted_logsumexp.h"
