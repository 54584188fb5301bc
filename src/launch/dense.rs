//! Library kernels that walk whole tensors, and so as a rule take their addresses from their arguments alone.
//!
//! If one launch of such a kernel did not fault, a repeat of it is not expected to either. One that does is still named
//! in the report, but among others.

/// PyTorch's templates for what it does to each element of a tensor.
const TORCH_TEMPLATES: &[&str] =
    &["elementwise_kernel", "unrolled_elementwise_kernel", "vectorized_elementwise_kernel", "reduce_kernel"];
/// Its other kernels lie in namespaces that bear the name of their source file.
const TORCH_PARTS: &[&str] =
    &["_layer_norm_kernel_cu_", "_SoftMax_cu_", "multi_tensor_apply_kernel", "CatArrayBatchedCopy"];
/// The products, convolutions and attention of cuBLAS and cuDNN.
const VENDOR_PREFIXES: &[&str] = &[
    "nvjet_",
    "sm80_xmma_",
    "sm90_xmma_",
    "_ZN8cublasLt19splitKreduce_kernel",
    "cudnn_generated_",
    "_ZN5cudnn6fusion",
];
/// The first asserts on its data, and the second loads pointers.
const EXCEPTIONS: &[&str] = &["cross_entropy", "ptrGroup"];

/// Takes the mangled name.
pub fn is_dense(name: &str) -> bool {
    let has_any = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let is_listed = match name.strip_prefix("_ZN2at6native") {
        Some(rest) => {
            let template = rest.trim_start_matches(|character: char| character.is_ascii_digit()).split('I').next();
            template.is_some_and(|template| TORCH_TEMPLATES.contains(&template)) || has_any(TORCH_PARTS)
        }
        None => VENDOR_PREFIXES.iter().any(|prefix| name.starts_with(prefix)),
    };
    is_listed && !has_any(EXCEPTIONS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_that_index_or_assert_by_data_are_not_dense() {
        assert!(is_dense(
            "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEESt5arrayIPcLm1EEEEviT0_T1_"
        ));
        assert!(is_dense("_ZN2at6native43_GLOBAL__N__b6de9c8c_10_SoftMax_cu_9f978f6322cunn_SoftMaxForwardRegIfff"));
        assert!(is_dense("nvjet_sm90_tst_128x64_64x8_1x2_h_bz_NTT"));
        for name in [
            "_ZN2at6native24index_elementwise_kernelILi128ELi4EZNS0_16gpu_index_kernel",
            "_ZN2at6native34_scatter_gather_elementwise_kernelILi128ELi8EZNS0_",
            "_ZN2at6native29vectorized_elementwise_kernelILi4EZZZNS0_29binary_cross_entropy_out_cuda",
            "_ZN2at6native39_GLOBAL__N__5cd812b1_7_Loss_cu_5b0651e138nll_loss_forward_reduce_cuda_kernel_2dIffl",
            "_Z13reduce_kernelIfEvPT_",
        ] {
            assert!(!is_dense(name), "{name}");
        }
    }
}
