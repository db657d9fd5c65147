fn main() -> std::process::ExitCode {
    felis::cli::main()
}
