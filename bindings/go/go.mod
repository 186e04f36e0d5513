module anyccl

go 1.21
