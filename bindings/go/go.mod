module anyccl

go 1.22
