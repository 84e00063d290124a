# Adds this script's folder to the user's PATH, or removes it.
param([ValidateSet('add', 'remove')] [string] $Action)
$ErrorActionPreference = 'Stop'

# Through the registry, because SetEnvironmentVariable would expand the other entries' %NAMES%.
$key = [Microsoft.Win32.Registry]::CurrentUser.CreateSubKey('Environment')
$path = [string] $key.GetValue('Path', '', 'DoNotExpandEnvironmentNames')
$entries = @($path -split ';' | Where-Object { $_ -and $_ -ne $PSScriptRoot })
if ($Action -eq 'add') { $entries += $PSScriptRoot }
$key.SetValue('Path', [string] ($entries -join ';'), 'ExpandString')
