"""The contract with C++: the catalogue of kernels, calls, dtypes and the FFI."""
