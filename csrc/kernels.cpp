// The one translation unit that is compiled for each instruction set, into namespace PYLLA_ISA.
#include "kernels.h"

#include "algebra/triangular.h"
#include "ops/cross_gram.h"
#include "ops/decoupled_kl.h"
#include "ops/factor_moments.h"
#include "ops/form_block.h"
#include "ops/gp_posterior.h"
#include "ops/langevin_step.h"
#include "ops/nuts_step.h"
#include "ops/outer_sum.h"
#include "ops/perceptron_density.h"
#include "ops/self_gram.h"
#include "ops/squared_norms.h"
#include "ops/squared_sum.h"
#include "ops/weighted_squares.h"

namespace pylla::PYLLA_ISA {

template <class Real>
constexpr Kernels kKernelsIn = {
    .cross_gram = cross_gram<Real>,
    .cross_gram_backward = cross_gram_backward<Real>,
    .self_gram = self_gram<Real>,
    .self_gram_backward = self_gram_backward<Real>,
    .form_block = form_block<Real>,
    .form_block_grad_a = form_block_grad_a<Real>,
    .form_block_grad_g = form_block_grad_g<Real>,
    .squared_sum = squared_sum<Real>,
    .weighted_squares = weighted_squares<Real>,
    .squared_norms = squared_norms<Real>,
    .gp_posterior = gp_posterior<Real>,
    .gp_posterior_backward = gp_posterior_backward<Real>,
    .decoupled_kl = decoupled_kl<Real>,
    .decoupled_kl_backward = decoupled_kl_backward<Real>,
    .langevin_step = langevin_step<Real>,
    .nuts_step = nuts_step<Real>,
    .perceptron_density = perceptron::density<Real>,
};

// constinit: no code of this instruction set may run while the module loads.
constinit const InstructionSet kKernels = {kKernelsIn<float>, kKernelsIn<double>, factor_moments,
                                           outer_sum};

}  // namespace pylla::PYLLA_ISA
