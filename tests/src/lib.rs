pub fn which(_: &str) -> Option<()> {
    None
}
