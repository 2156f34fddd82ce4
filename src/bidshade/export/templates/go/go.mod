module bidshade

go 1.19
