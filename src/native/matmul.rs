//! Runs matmuls on ggml's CPU back end outside any model, for a benchmark of single matmuls.

use std::ptr;

use super::tensor::TensorInfo;
use super::{backend, scratch, sys};
use crate::error::{Error, Result};

/// A weight matrix, the input to multiply it by, and how many copies of the matrix to make.
pub struct MatmulSetup<'a> {
    /// The matrix's weight type, and its shape as `[columns, rows]`.
    pub matrix: &'a TensorInfo,
    /// The matrix's data, encoded in its weight type.
    pub weights: &'a [u8],
    /// The input has one vector of `columns` values for each token.
    pub input: &'a [f32],
    /// The number of groups of copies. The matmuls of one group are computed by a single call.
    pub groups: usize,
    pub copies_per_group: usize,
    pub threads: u32,
}

/// Holds a ggml graph for each group of copies. A graph multiplies the input by each of its copies.
pub struct GgmlMatmuls {
    backend: sys::ggml_backend_t,
    /// The copies of the matrix. They have a buffer of their own, so that ggml can repack them.
    _weights: TensorSet,
    /// The input and the outputs.
    _activations: TensorSet,
    graphs: Vec<*mut sys::ggml_cgraph>,
    /// The first matmul's output. Every other matmul writes to the same memory.
    output: *mut sys::ggml_tensor,
}

/// A ggml context, which holds the descriptions of tensors, and the buffer that holds their data.
struct TensorSet {
    context: *mut sys::ggml_context,
    /// This is null until `allocate` has succeeded.
    buffer: sys::ggml_backend_buffer_t,
}

impl TensorSet {
    /// `mem_size` is the room for descriptions of tensors and graphs, in bytes.
    fn new(mem_size: usize) -> Self {
        let params =
            sys::ggml_init_params { mem_size, mem_buffer: ptr::null_mut(), no_alloc: true };
        // SAFETY: with a null `mem_buffer`, ggml allocates the context's memory itself.
        Self { context: unsafe { sys::ggml_init(params) }, buffer: ptr::null_mut() }
    }

    /// Allocates the data of all tensors in the context.
    ///
    /// # Safety
    /// `buffer_type` must be one of ggml's buffer types.
    unsafe fn allocate(&mut self, buffer_type: sys::ggml_backend_buffer_type_t) -> Result<()> {
        // SAFETY: the context is alive, and the caller vouches for the buffer type.
        self.buffer =
            unsafe { sys::ggml_backend_alloc_ctx_tensors_from_buft(self.context, buffer_type) };
        if self.buffer.is_null() {
            return Err(Error::Engine("ggml cannot allocate the matrices".into()));
        }
        Ok(())
    }
}

impl Drop for TensorSet {
    fn drop(&mut self) {
        // SAFETY: this struct owns both, and freeing a null buffer does nothing.
        unsafe {
            sys::ggml_backend_buffer_free(self.buffer);
            sys::ggml_free(self.context);
        }
    }
}

/// Returns the buffer type in which llama.cpp would put the weights of `matmul`. That is the first of
/// the device's "extra" buffer types that supports the matmul, or else the device's plain type. The
/// extra types repack weights for faster kernels.
///
/// # Safety
/// `device` must be a ggml device, and `matmul` a `MUL_MAT` node whose tensors have no buffers yet.
unsafe fn buffer_type_for_weights(
    device: sys::ggml_backend_dev_t,
    matmul: *mut sys::ggml_tensor,
) -> sys::ggml_backend_buffer_type_t {
    // SAFETY: ggml-backend.h gives this type for the function that is looked up by name, and the
    // list that the function returns ends with a null.
    unsafe {
        let registry = sys::ggml_backend_dev_backend_reg(device);
        let address = sys::ggml_backend_reg_get_proc_address(
            registry,
            c"ggml_backend_dev_get_extra_bufts".as_ptr(),
        );
        let list_extra_types: sys::ggml_backend_dev_get_extra_bufts_t =
            std::mem::transmute(address);
        let mut candidate = match list_extra_types {
            Some(list_extra_types) => list_extra_types(device),
            None => ptr::null_mut(),
        };
        let weights = (*matmul).src[0];
        while !candidate.is_null() && !(*candidate).is_null() {
            // ggml judges a matmul by its weights' buffer, so they get an empty one for the question.
            let empty_buffer = sys::ggml_backend_buft_alloc_buffer(*candidate, 0);
            (*weights).buffer = empty_buffer;
            let is_supported = sys::ggml_backend_dev_supports_op(device, matmul);
            (*weights).buffer = ptr::null_mut();
            sys::ggml_backend_buffer_free(empty_buffer);
            if is_supported {
                return *candidate;
            }
            candidate = candidate.add(1);
        }
        sys::ggml_backend_dev_buffer_type(device)
    }
}

impl GgmlMatmuls {
    pub fn new(setup: &MatmulSetup) -> Result<Self> {
        assert!(backend::is_bundled(), "single matmuls run only on the bundled ggml");
        let &MatmulSetup { matrix, groups, copies_per_group, .. } = setup;
        let device = backend::device_named("CPU")?.raw;
        let columns = matrix.shape[0] as i64;
        let rows = matrix.shape[1] as i64;
        let copies = groups * copies_per_group;
        assert_eq!(setup.weights.len() as u64, matrix.size().0);
        assert!(setup.input.len().is_multiple_of(columns as usize));
        assert!(copies > 0);
        let tokens = setup.input.len() as i64 / columns;
        // A graph holds a matrix and a matmul node for each copy, and the shared input.
        let graph_size = 2 * copies_per_group + 1;

        // SAFETY: `mem_size` has room for every tensor and graph that is made in either context, and
        // the assertions above ensure that each tensor is given exactly its own number of bytes.
        unsafe {
            // Each context holds one tensor for each copy. The 2 more are the input and a spare.
            let mem_size = (copies + 2) * sys::ggml_tensor_overhead()
                + groups * sys::ggml_graph_overhead_custom(graph_size, false);
            let mut weights = TensorSet::new(mem_size);
            let mut activations = TensorSet::new(mem_size);

            let input =
                sys::ggml_new_tensor_2d(activations.context, sys::GGML_TYPE_F32, columns, tokens);
            let mut matmuls = Vec::new();
            for _ in 0..copies {
                let copy =
                    sys::ggml_new_tensor_2d(weights.context, matrix.kind.raw(), columns, rows);
                matmuls.push(sys::ggml_mul_mat(activations.context, copy, input));
            }
            // All matmuls write to the same memory, as the layers of a real model reuse theirs.
            let output = matmuls[0];
            for &matmul in &matmuls[1..] {
                (*matmul).view_src = output;
            }

            let mut graphs = Vec::new();
            for group in matmuls.chunks(copies_per_group) {
                let graph = sys::ggml_new_graph_custom(activations.context, graph_size, false);
                for &matmul in group {
                    sys::ggml_build_forward_expand(graph, matmul);
                }
                graphs.push(graph);
            }

            weights.allocate(buffer_type_for_weights(device, output))?;
            activations.allocate(sys::ggml_backend_dev_buffer_type(device))?;
            upload(input, bytemuck::cast_slice(setup.input));
            for matmul in matmuls {
                upload((*matmul).src[0], setup.weights);
            }

            // This aligns the back end's scratch buffer as it is aligned when a model runs.
            let backend = scratch::new_cpu_backend(device, std::ptr::null());
            sys::ggml_backend_cpu_set_n_threads(backend, setup.threads as i32);
            Ok(Self { backend, _weights: weights, _activations: activations, graphs, output })
        }
    }

    /// Runs the matmuls of the group with this index.
    pub fn compute_graph(&mut self, group: usize) -> Result<()> {
        // SAFETY: all tensors of the graph are allocated.
        match unsafe { sys::ggml_backend_graph_compute(self.backend, self.graphs[group]) } {
            sys::GGML_STATUS_SUCCESS => Ok(()),
            status => Err(Error::Engine(format!("ggml's matmul failed with status {status}"))),
        }
    }

    /// Returns the output of the latest matmul.
    pub fn read_output(&self) -> Vec<f32> {
        // SAFETY: the output is an allocated f32 tensor, and exactly its bytes are read.
        unsafe {
            let mut values = vec![0f32; sys::ggml_nelements(self.output) as usize];
            let size = size_of_val(values.as_slice());
            sys::ggml_backend_tensor_get(self.output, values.as_mut_ptr().cast(), 0, size);
            values
        }
    }
}

/// Copies `data` into a tensor. A buffer type that repacks weights does so now.
///
/// # Safety
/// `tensor` must be allocated, and must be as large as `data`.
unsafe fn upload(tensor: *mut sys::ggml_tensor, data: &[u8]) {
    // SAFETY: the caller vouches for the tensor and its size.
    unsafe { sys::ggml_backend_tensor_set(tensor, data.as_ptr().cast(), 0, data.len()) }
}

impl Drop for GgmlMatmuls {
    fn drop(&mut self) {
        // SAFETY: this struct owns the back end, which is not computing.
        unsafe { sys::ggml_backend_free(self.backend) }
    }
}
