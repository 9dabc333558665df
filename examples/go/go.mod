module squares

go 1.19
