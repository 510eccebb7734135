//! Finds the points that are nearest to another.
use std::ffi::{c_void, CStr};
use std::os::raw::{c_char, c_int};
use std::ptr::null_mut;

const COUNT: usize = 3; // as in search.tdsl

// As `tdslc search.tdsl --header search.h` declares them.
extern "C" {
    fn search_nearest(
        context: *mut c_void,
        n: i64,
        points: *const [f32; 2],
        query: &[f32; 2],
        distances: &mut [f32; COUNT],
        indices: &mut [i64; COUNT],
    ) -> c_int;
    fn tdsl_message(context: *mut c_void) -> *const c_char;
}

fn nearest(points: &[[f32; 2]], query: [f32; 2]) -> Result<([f32; COUNT], [i64; COUNT]), String> {
    let (mut distances, mut indices) = ([0.0; COUNT], [0; COUNT]);
    // SAFETY: each buffer has the shape in the function's signature, and any thread may pass a null context.
    unsafe {
        let n = points.len() as i64;
        match search_nearest(null_mut(), n, points.as_ptr(), &query, &mut distances, &mut indices) {
            0 => Ok((distances, indices)),
            _ => Err(CStr::from_ptr(tdsl_message(null_mut())).to_string_lossy().into()),
        }
    }
}

fn main() {
    let points = [[6.0, 8.0], [3.0, 4.0], [9.0, 9.0], [0.0, 1.0], [2.0, 0.0]];
    println!("{:?}", nearest(&points, [0.0, 0.0]));
    // Two points are too few, which is an error and not a crash.
    println!("{:?}", nearest(&points[..2], [0.0, 0.0]));
}
