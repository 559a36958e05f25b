"""The OpenAPI document, made from the types that the routes read and write, and a page that shows it."""
