//! Has a C++ compiler compare our declarations with a vendor's real headers, from `prepare_third_party.sh`.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use super::table::Declaration;

/// The start of the C++ source. It compares pointers without `const`, which vendors use unevenly and which changes no
/// call.
const PRELUDE: &str = "
#include <cstdarg>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#define QUOTED(name) #name
#define EXPANDED(name) QUOTED(name)
using c_void = void; using c_char = char; using c_int = int; using c_uint = unsigned; using usize = size_t;
using u8 = unsigned char; using u64 = uint64_t; using f32 = float;
template <class T> struct Plain { using type = T; };
template <class T> using plain = typename Plain<std::remove_const_t<T>>::type;
template <class T> struct Plain<T*> { using type = plain<T>*; };
template <class R, class... A> struct Plain<R(A...)> { using type = plain<R>(plain<A>...); };
";

/// A C++ source file of static assertions about one vendor's headers.
pub(crate) struct HeaderCheck {
    source: String,
    /// The prefixes that pick this vendor's name from the several that a declaration has.
    prefixes: &'static [&'static str],
}

fn c_type(rust: &str) -> String {
    match rust.trim().strip_prefix("*mut").or(rust.trim().strip_prefix("*const")) {
        Some(pointee) => c_type(pointee) + "*",
        None => rust.replace("()", "void"),
    }
}

impl HeaderCheck {
    pub fn new(includes: &str, prefixes: &'static [&'static str]) -> Self {
        Self { source: format!("{PRELUDE}{includes}\n"), prefixes }
    }

    fn name(&self, names: &[&'static str]) -> &'static str {
        names.iter().find(|name| self.prefixes.iter().any(|prefix| name.starts_with(prefix))).unwrap()
    }

    pub fn assert(&mut self, condition: impl std::fmt::Display) {
        self.source += &format!("static_assert({condition});\n");
    }

    /// Says which C type stands for `T` in signatures, and checks their sizes.
    pub fn alias<T>(&mut self, c: &str) {
        let rust = std::any::type_name::<T>().rsplit("::").next().unwrap();
        self.alias_as::<T>(rust, c);
    }

    pub fn alias_as<T>(&mut self, rust: &str, c: &str) {
        self.source += &format!("using {rust} = {c};\n");
        self.assert(format_args!("sizeof({c}) == {} && alignof({c}) == {}", size_of::<T>(), align_of::<T>()));
    }

    /// As `alias`, for a struct of which we declare only the first fields: each by its name, offset and size.
    pub fn prefix<T>(&mut self, c: &str, fields: Vec<(&str, usize, usize)>) {
        self.source += &format!("using {} = {c};\n", std::any::type_name::<T>().rsplit("::").next().unwrap());
        for (field, offset, size) in fields {
            self.assert(format_args!("offsetof({c}, {field}) == {offset} && sizeof((({c}*)0)->{field}) == {size}"));
        }
    }

    pub fn values(&mut self, values: &[(&[&'static str], i64)]) {
        for (names, value) in values {
            self.assert(format_args!("(long long)({}) == {value}", self.name(names)));
        }
    }

    pub fn functions(&mut self, declarations: &[Declaration]) {
        for Declaration { names, parameters, result } in declarations {
            let parameters: Vec<_> = parameters.iter().map(|parameter| c_type(parameter)).collect();
            let (name, ours) = (self.name(names), format!("{}({})", c_type(result), parameters.join(", ")));
            // A name that is a macro for a versioned symbol would load the wrong one.
            self.assert(format_args!("std::string_view(EXPANDED({name})) == \"{name}\""));
            self.assert(format_args!(
                "std::is_same_v<plain<std::remove_pointer_t<decltype(pick<{}>(&{name}))>>, plain<{ours}>>",
                parameters.len()
            ));
        }
    }

    /// Compiles the source. The include `folders` are relative to the repository's root.
    fn compile(&self, folders: &[&str]) -> Result<(), String> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let mut compiler = Command::new("g++");
        compiler
            .args(["-std=c++17", "-fsyntax-only", "-w", "-x", "c++", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped());
        let mut compiler =
            compiler.args(folders.iter().map(|folder| format!("-I{}", root.join(folder).display()))).spawn().unwrap();
        // Picks the C function among C++ overloads, which are templates.
        let pick = "template <int N, class R, class... A, class = std::enable_if_t<sizeof...(A) == N>> auto pick(R (*f)(A...)) { return f; }\n";
        compiler
            .stdin
            .take()
            .unwrap()
            .write_all(self.source.replacen("template", &format!("{pick}template"), 1).as_bytes())
            .unwrap();
        let output = compiler.wait_with_output().unwrap();
        if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
    }

    /// Panics unless all assertions hold. It also shows that the check can fail, by declaring the function `known` with
    /// a parameter that no function has.
    pub fn run(mut self, folders: &[&str], known: &'static [&'static str]) {
        self.compile(folders).unwrap_or_else(|errors| panic!("{errors}\n{}", self.source));
        self.functions(&[Declaration { names: known, parameters: &["double"], result: "()" }]);
        assert!(self.compile(folders).is_err());
    }
}

/// The name, offset and size of each field, for [`HeaderCheck::prefix`].
#[cfg(ucx)]
macro_rules! fields {
    ($type:ty: $($field:ident $(as $c:literal)?),+) => {{
        fn size<T, F>(_: fn(&T) -> &F) -> usize {
            size_of::<F>()
        }
        vec![$(([$($c,)? stringify!($field)][0], std::mem::offset_of!($type, $field), size(|value: &$type| &value.$field))),+]
    }};
}
#[cfg(ucx)]
pub(crate) use fields;
