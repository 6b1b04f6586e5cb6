//! Matrix products on ggml's CPU back end, outside any model.

use std::ptr;

use super::tensor::TensorInfo;
use super::{backend, sys};
use crate::error::{Error, Result};

/// Graphs that each multiply one input by several copies of a matrix.
pub struct Products {
    backend: sys::ggml_backend_t,
    contexts: [*mut sys::ggml_context; 2],
    buffers: [sys::ggml_backend_buffer_t; 2],
    graphs: Vec<*mut sys::ggml_cgraph>,
    /// Of the first product.
    result: *mut sys::ggml_tensor,
}

/// The layout that llama.cpp would choose for the weights of `product`.
///
/// # Safety
/// `product` is a matrix product whose tensors have no buffers.
unsafe fn layout(
    device: sys::ggml_backend_dev_t,
    product: *mut sys::ggml_tensor,
) -> sys::ggml_backend_buffer_type_t {
    // SAFETY: the function has this type in ggml-backend.h, and its list ends with a null.
    unsafe {
        let registry = sys::ggml_backend_dev_backend_reg(device);
        let address = sys::ggml_backend_reg_get_proc_address(
            registry,
            c"ggml_backend_dev_get_extra_bufts".as_ptr(),
        );
        let extras: sys::ggml_backend_dev_get_extra_bufts_t = std::mem::transmute(address);
        let mut next = extras.map_or(ptr::null_mut(), |list| list(device));
        while !next.is_null() && !(*next).is_null() {
            let (weights, trial) =
                ((*product).src[0], sys::ggml_backend_buft_alloc_buffer(*next, 0));
            (*weights).buffer = trial;
            let fits = sys::ggml_backend_dev_supports_op(device, product);
            (*weights).buffer = ptr::null_mut();
            sys::ggml_backend_buffer_free(trial);
            if fits {
                return *next;
            }
            next = next.add(1);
        }
        sys::ggml_backend_dev_buffer_type(device)
    }
}

impl Products {
    /// `copies` is the number of graphs, and of products in each.
    pub fn new(
        matrix: &TensorInfo,
        weights: &[u8],
        input: &[f32],
        copies: (usize, usize),
        threads: u32,
    ) -> Result<Self> {
        let (device, (graphs, each)) = (backend::device_named("CPU")?, copies);
        let (columns, rows) = (matrix.shape[0] as i64, matrix.shape[1] as i64);
        assert!(
            weights.len() as u64 == matrix.size().0
                && input.len().is_multiple_of(columns as usize)
                && graphs * each > 0
        );
        // SAFETY: each context has room for what is made in it, and each tensor gets exactly its bytes.
        unsafe {
            let mem_size = (graphs * each + 2) * sys::ggml_tensor_overhead()
                + graphs * sys::ggml_graph_overhead_custom(2 * each + 1, false);
            let contexts = [(); 2].map(|()| {
                sys::ggml_init(sys::ggml_init_params {
                    mem_size,
                    mem_buffer: ptr::null_mut(),
                    no_alloc: true,
                })
            });
            let [stored, computed] = contexts;
            let tokens = sys::ggml_new_tensor_2d(
                computed,
                sys::GGML_TYPE_F32,
                columns,
                input.len() as i64 / columns,
            );
            let copy = |_| {
                sys::ggml_mul_mat(
                    computed,
                    sys::ggml_new_tensor_2d(stored, matrix.kind.raw(), columns, rows),
                    tokens,
                )
            };
            let products = Vec::from_iter((0..graphs * each).map(copy));
            let graph = |products: &[*mut sys::ggml_tensor]| {
                let graph = sys::ggml_new_graph_custom(computed, 2 * each + 1, false);
                products.iter().for_each(|&product| sys::ggml_build_forward_expand(graph, product));
                graph
            };
            // All results share one place, as those of a model's layers do.
            let (result, plain) = (products[0], sys::ggml_backend_dev_buffer_type(device));
            products[1..].iter().for_each(|&product| (*product).view_src = result);
            let this = Self {
                graphs: products.chunks(each).map(graph).collect(),
                backend: sys::ggml_backend_cpu_init(),
                buffers: [(stored, layout(device, result)), (computed, plain)].map(
                    |(context, layout)| {
                        sys::ggml_backend_alloc_ctx_tensors_from_buft(context, layout)
                    },
                ),
                contexts,
                result,
            };
            if this.buffers.iter().any(|buffer| buffer.is_null()) {
                return Err(Error::Engine("ggml cannot allocate the matrices".into()));
            }
            super::scratch::fix(this.backend);
            sys::ggml_backend_cpu_set_n_threads(this.backend, threads as i32);
            sys::ggml_backend_tensor_set(tokens, input.as_ptr().cast(), 0, size_of_val(input));
            for product in products {
                sys::ggml_backend_tensor_set(
                    (*product).src[0],
                    weights.as_ptr().cast(),
                    0,
                    weights.len(),
                );
            }
            Ok(this)
        }
    }

    pub fn compute(&mut self, graph: usize) -> Result<()> {
        // SAFETY: all its tensors are allocated.
        match unsafe { sys::ggml_backend_graph_compute(self.backend, self.graphs[graph]) } {
            sys::GGML_STATUS_SUCCESS => Ok(()),
            status => Err(Error::Engine(format!("ggml's product failed with status {status}"))),
        }
    }

    pub fn result(&self) -> Vec<f32> {
        // SAFETY: the range is the tensor's own.
        unsafe {
            let mut values = vec![0f32; sys::ggml_nelements(self.result) as usize];
            sys::ggml_backend_tensor_get(
                self.result,
                values.as_mut_ptr().cast(),
                0,
                4 * values.len(),
            );
            values
        }
    }
}

impl Drop for Products {
    fn drop(&mut self) {
        // SAFETY: all are ours alone, and freeing a null buffer does nothing.
        unsafe {
            self.buffers.iter().for_each(|&buffer| sys::ggml_backend_buffer_free(buffer));
            self.contexts.iter().for_each(|&context| sys::ggml_free(context));
            sys::ggml_backend_free(self.backend);
        }
    }
}
