//! Tests of `anyccl bench`.

use std::fs;

use rstest::rstest;

use crate::{ANYCCL, anyccl, finish, start, succeed};

#[test]
fn prints_a_table() {
    let table = succeed(&mut anyccl("bench -b 8 -e 8K -f 32 --iters 5"));
    let rows: Vec<Vec<_>> =
        table.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_whitespace().collect()).collect();
    assert!(table.contains("all_reduce f32 sum on shm, 2 ranks") && table.contains("0 OK"), "{table}");
    let shown: Vec<_> = rows.iter().map(|row| (row[0], row[1], row[5], row.len())).collect();
    assert_eq!(shown, [("8", "2", "0", 10), ("256", "64", "0", 10), ("8192", "2048", "0", 10)]);
}

/// Runs `anyccl bench`, and returns the rows of its output.
pub fn json_rows(arguments: &str) -> Vec<serde_json::Value> {
    serde_json::from_str(&succeed(&mut anyccl(&format!("bench --format json {arguments}")))).unwrap()
}

#[rstest]
fn checks_every_operation(#[values("", "--in-place --rewrite")] mode: &str) {
    let rows = json_rows(&format!("-n 3 --op all --backend shm,tcp -b 12 -e 120000 -f 100 --iters 4 {mode}"));
    assert_eq!(rows.len(), 2 * (16 * 3 + 1));
    for row in rows {
        let number = |field: &str| row[field].as_f64().unwrap();
        let factor = match row["op"].as_str().unwrap() {
            "all_reduce" => 4.0 / 3.0,
            "reduce" | "scan" | "exclusive_scan" | "broadcast" | "send_recv" | "barrier" => 1.0,
            _ => 2.0 / 3.0,
        };
        let near = |a: f64, b: f64| (a - b).abs() < 1e-3 + a * 1e-3;
        assert!(near(number("algbw_gbs"), number("bytes") / number("time_us") / 1e3), "{row}");
        assert!(near(number("busbw_gbs"), number("algbw_gbs") * factor), "{row}");
        assert!(["min_us", "p50_us", "p99_us", "max_us"].map(number).is_sorted() && number("min_us") > 0.0, "{row}");
        assert_eq!(row["wrong"], 0, "{row}");
    }
}

#[rstest]
#[case("i8,u8,i16,u16,i32,u32,i64,u64,f8e4m3,f8e5m2,f16,bf16,f32,f64", "sum,prod,min,max,avg", 70)]
#[case("i8,u64", "bit_and,bit_or,bit_xor", 6)]
fn checks_every_type_and_reduction(#[case] types: &str, #[case] reductions: &str, #[case] count: usize) {
    let rows = json_rows(&format!("-n 7 --backend tcp -d {types} -o {reductions} -b 16K -e 16K --iters 1"));
    assert_eq!(rows.iter().filter(|row| row["wrong"] == 0).count(), count);
}

#[test]
fn writes_csv_and_a_plot() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("a & plot.svg");
    let csv = succeed(anyccl("bench --op gather,reduce -e 64 --iters 3 --format csv --plot").arg(&plot));
    let lines: Vec<_> = csv.lines().collect();
    assert!(
        lines[0].starts_with("backend,op,dtype,reduce_op,ranks,in_place,on_device,bytes,count,iters,time_us,"),
        "{csv}"
    );
    assert!(lines.len() == 9 && lines[1].starts_with("shm,gather,f32,,2,false,false,8,2,3,"), "{csv}");
    let svg = fs::read_to_string(plot).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("gather f32 on shm") && svg.contains("reduce f32 sum on shm"));
}

#[test]
fn joins_the_job_of_a_launcher() {
    let output = succeed(anyccl("run -n 3 --").arg(ANYCCL).args("bench -e 8 --iters 2 --format csv".split(' ')));
    assert!(output.lines().count() == 2 && output.contains("[0] shm,all_reduce,f32,sum,3,"), "{output}");
}

#[rstest]
#[case("int8", 0.4..1.0)]
#[case("bf16", 0.1..0.3)]
fn shows_the_error_of_compression_between_hosts(#[case] compression: &str, #[case] percent: std::ops::Range<f64>) {
    let folder = tempfile::tempdir().unwrap();
    let operations = "all_reduce,reduce,reduce_scatter,all_gather";
    let ranks = ["0", "1"].map(|rank| {
        let mut command = anyccl(&format!("bench --compress {compression} --op {operations} -b 64K -e 64K --iters 2"));
        command.env("ANYCCL_RENDEZVOUS", format!("file://{}", folder.path().display()));
        start(command.envs([
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("ANYCCL_HOST_ID", rank),
            ("ANYCCL_INTERFACE", "127.0.0.0/8"),
        ]))
    });
    let [table, _] = ranks.map(finish).map(|rank| if rank.code == Some(0) { rank.out } else { panic!("{}", rank.err) });
    let errors = table.lines().filter(|line| !line.starts_with('#')).flat_map(|line| line.split_whitespace().nth(10));
    assert_eq!(errors.filter(|error| percent.contains(&error.parse().unwrap())).count(), 4, "{table}");
    assert!(table.contains(&format!("all_reduce f32 sum as {compression} on tcp")), "{table}");
}
