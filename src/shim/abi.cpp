#include "shim/abi.hpp"

#include <new>

#include "dp/error.hpp"

namespace dp::detail::shim {

Result result_of(const std::exception_ptr& error) noexcept {
  try {
    std::rethrow_exception(error);
  } catch (const NcclError& nccl_error) {
    return nccl_error.result();
  } catch (const Mismatch&) {
    return nccl_code::invalid_usage;
  } catch (const InvalidArgument&) {
    return nccl_code::invalid_argument;
  } catch (const Timeout&) {
    return nccl_code::system_error;  // Older programs do not know ncclTimeout.
  } catch (const RankLost&) {
    return nccl_code::remote_error;
  } catch (const Aborted&) {
    return nccl_code::remote_error;
  } catch (const Error&) {
    return nccl_code::cuda_error;
  } catch (const std::bad_alloc&) {
    return nccl_code::system_error;
  } catch (...) {
    return nccl_code::internal_error;
  }
}

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return thrown.what();
  }
}

}  // namespace dp::detail::shim
