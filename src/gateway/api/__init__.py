"""HTTP. The only package that imports Litestar."""
